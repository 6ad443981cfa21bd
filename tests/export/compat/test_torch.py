"""Canaries: a failure here means that a private part of PyTorch moved, and compat/torch.py must follow."""

import pytest
import sympy
import torch
import transformers
from torch.export import Dim

from tapwise_export.compat import torch as compat
from tests.support.references import Call

aten = torch.ops.aten


def trace(function):
    with compat.size_oblivious(), compat.guard_slices():
        axes = ({0: Dim.DYNAMIC},)
        return torch.export.export(Call(function), (torch.ones(8, 3),), dynamic_shapes=axes, strict=False)


def first_size(program):
    return program.graph.output_node().args[0][0].meta["val"].shape[0]


def test_ops_have_their_types_and_schemas():
    assert isinstance(aten.add.Tensor, compat.OpOverload)
    assert isinstance(torch.ops.higher_order.cond, compat.HigherOrderOperator)
    schema = compat.schema_of(aten.add.Tensor)
    alpha = schema.arguments[-1]
    assert (alpha.name, alpha.default_value, alpha.kwarg_only, len(schema.returns)) == ("alpha", 1, True, 1)


def test_pytree_gives_paths_that_read_as_python():
    leaves, tree = compat.pytree.tree_flatten_with_path(((1,), {"mask": 2}))
    assert ["".join(map(str, path)) for path, _ in leaves] == ["[0][0]", "[1]['mask']"]
    doubled = compat.pytree.tree_map_only(int, lambda n: 2 * n, compat.pytree.tree_unflatten([3, 4], tree))
    assert compat.pytree.tree_leaves(doubled) == [6, 8]


@pytest.mark.parametrize("op", [aten.lstm.input, aten.unfold_backward.default])
def test_decompositions_beyond_the_default_table(op):
    assert callable(compat.decompositions([op])[op])


def test_an_op_takes_a_shape_function_once():
    with torch.library._scoped_library("tapwise_canary", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        op = torch.ops.tapwise_canary.twice.default
        compat.add_shape_function(op, lambda x: x.new_empty(2 * len(x)))
        compat.add_shape_function(op, lambda x: x)
        with torch._dispatch.python.enable_python_dispatcher():
            assert op(torch.ones(3, device="meta")).shape == (6,)


def test_a_branch_on_a_size_leaves_a_guard():
    program = trace(lambda x: x + 1 if x.shape[0] % 4 == 0 else x)
    assert any("L['x'].size()[0] % 4" in guard for guard in compat.guard_sources(program))


def test_a_slice_keeps_a_size_that_the_inputs_decide():
    size = first_size(trace(lambda x: x[2:]))
    assert not compat.free_unbacked_symbols(size)
    assert compat.sample_size(size) == 6
    assert not compat.statically_known_true(size == 6)


def test_a_size_that_the_data_decides_is_told_apart():
    assert compat.free_unbacked_symbols(first_size(trace(torch.nonzero)))


def test_a_region_without_gradients_is_one_node():
    program = trace(lambda x: torch.no_grad()(torch.sin)(x) + x)
    (region,) = filter(compat.is_no_grad_region, program.graph.nodes)
    assert "aten.sin" in getattr(program.graph_module, region.args[1].target).code


def test_a_compiled_module_keeps_the_original():
    compiled = torch.compile(linear := torch.nn.Linear(1, 1), backend="eager")
    assert getattr(compiled, compat.COMPILED) is linear
    assert f"{compat.COMPILED}.weight" in compiled.state_dict()


def test_a_custom_function_is_found_in_autograds_graph():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)

    x = torch.ones(1, requires_grad=True)
    assert compat.custom_function(Twice.apply(x).grad_fn) is Twice
    assert compat.custom_function((2 * x).grad_fn) is None


def test_a_configuration_forgets_foreign_kernels():
    config = transformers.PreTrainedConfig(attn_implementation="some/one", experts_implementation="some/one")
    assert list(vars(config).values()).count("some/one") == 2
    compat.use_own_kernels(config)
    assert "some/one" not in vars(config).values()


def test_the_onnx_exporter_asks_the_program_to_decompose_itself():
    program, tables = trace(lambda x: x.relu()), []
    other = trace(lambda x: x.sigmoid()).run_decompositions({})
    stand_in = compat.with_decomposer(program, lambda table: tables.append(table) or other)
    written = torch.onnx.export(stand_in, dynamo=True, verbose=False)
    assert [node.op_type for node in written.model.graph] == ["Sigmoid"]
    assert (aten.hardsigmoid_backward.default in tables[0], aten.relu.default in tables[0]) == (True, False)


def test_remembering_changes_no_answer_of_sympys():
    size = sympy.Symbol("size")
    questions = [size + 1, sympy.sqrt(2) + 1, size, sympy.Integer(3)]
    with compat.remembering_numbers():
        assert [each.is_number for each in questions * 2] == [False, True, False, True] * 2


def test_remembering_changes_no_node_size_or_guard():
    def function(x):
        y = torch.cat([x, x[1:]]).reshape(-1)[::2]
        return y.new_zeros(y.shape[0] * x.shape[0] + 1) if y.shape[0] > x.shape[0] + 2 else y

    def captured():
        program = trace(function).run_decompositions()
        return program.graph_module.code, str(first_size(program)), compat.guard_sources(program)

    with compat.remembering_numbers():
        remembered = captured()
    assert remembered == captured()
