"""The layouts of public datasets, of Kaggle and of labelling tools, with a few tiny files each."""

import json
import re
from itertools import product

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import tapwise
from tapwise.cli import app
from tapwise_export.media.codecs.decoding import decode
from tapwise_export.media.processing import Input
from tapwise_server.datasets import contents, layouts
from tapwise_server.datasets.layouts import Selection
from tapwise_server.datasets.roles import Wanted
from tests.support import dicom
from tests.support.archives import zip_of
from tests.support.datasets import IDS, MASK, PHOTO, model, paletted, volume
from tests.support.pictures import photo, saved
from tests.support.references import noise
from tests.support.training import Job

COLORS = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0]])
KINDS = {
    "x": PHOTO,
    "y": MASK,
    "photo": PHOTO,
    "mask": MASK,
    "drawn": saved(Image.fromarray(COLORS[IDS])),
    "scan": volume(noise(8, 8, 8)),
    "ids": volume(np.stack([IDS] * 8)),
    "depth": saved(Image.fromarray(np.arange(64, dtype=np.uint16).reshape(8, 8) * 100)),
    "x4": saved(photo(4, 4)),
    "x16": saved(photo(16, 16)),
}
TRAIN, VALIDATION = (1, 2, 3, 10), (4, 11)
MASKS, DEPTH = Wanted("masks", {"x": 1}), Wanted("depth", {"x": 1})
CLASSES, DOUBLED = Wanted("classes", {"x": 1}), Wanted("images", {"x": 1}, 2)


def names_of(template, numbers):
    return [template.format(n=n, city=("ulm", "bonn")[n % 2], odd=f"{n * 7919:x}h") for n in numbers]


def made(rows, texts=None):
    """A row is `kind template`, and then the template of the validation files if there are any."""
    files = {name: text.encode() for name, text in (texts or {}).items()}
    for kind, *templates in map(str.split, rows):
        for template, numbers in zip(templates, (TRAIN, VALIDATION), strict=False):
            files |= dict.fromkeys(names_of(template, numbers), KINDS[kind])
    return files


@pytest.fixture
def find(tmp_path):
    def found(files, wanted=MASKS, **fields):
        (path := tmp_path / "data.zip").write_bytes(zip_of(files))
        return layouts.find(contents.of(path), wanted, Selection(**fields))

    return found


def pairs(layout):
    return {s: {(*e.files["x"], e.label) for e in examples} for s, examples in layout.splits.items()}


def expected(rows):
    columns = [row.split()[1:] for row in rows]
    by_split = zip(("train", "validation"), zip(*columns, strict=True), (TRAIN, VALIDATION), strict=False)
    return {
        split: {*zip(*(names_of(t, numbers) for t in own), strict=True)} for split, own, numbers in by_split
    }


# Each has the rows of its inputs and its labels, the rows of what lies beside them, and what the model wants.
LAYOUTS = {
    "Cityscapes": (
        [
            "x leftImg8bit/train/{city}/{city}_{n:06}_leftImg8bit.png leftImg8bit/val/a/{n}_leftImg8bit.png",
            "y gtFine/train/{city}/{city}_{n:06}_gtFine_labelIds.png gtFine/val/a/{n}_gtFine_labelIds.png",
        ],
        [
            "drawn gtFine/train/{city}/{city}_{n:06}_gtFine_color.png gtFine/val/a/{n}_gtFine_color.png",
            "mask gtFine/train/{city}/{city}_{n:06}_gtFine_instanceIds.png",
        ],
    ),
    "KITTI": (
        ["x training/image_2/{n:06}_10.png", "y training/semantic/{n:06}_10.png"],
        ["drawn training/semantic_rgb/{n:06}_10.png", "mask training/instance/{n:06}_10.png"],
    ),
    "CholecSeg8k": (
        ["x video_{city}/frame_{n}_endo.png", "y video_{city}/frame_{n}_endo_mask.png"],
        ["drawn video_{city}/frame_{n}_endo_color_mask.png"],
    ),
    "ADE20K": (
        [
            "x ADE/images/training/ADE_train_{n:08}.jpg ADE/images/validation/ADE_val_{n:08}.jpg",
            "y ADE/annotations/training/ADE_train_{n:08}.png ADE/annotations/validation/ADE_val_{n:08}.png",
        ],
        [],
    ),
    "CamVid": (
        ["x 701_StillsRaw_full/0001TP_{n:06}.png", "drawn LabeledApproved_full/0001TP_{n:06}_L.png"],
        [],
    ),
    "CamVid on Kaggle": (
        ["x train/Seq_{n}.png val/Seq_{n}.png", "drawn train_labels/Seq_{n}_L.png val_labels/Seq_{n}_L.png"],
        [],
    ),
    "CamVid for SegNet": (["x train/{n}.png val/{n}.png", "y trainannot/{n}.png valannot/{n}.png"], []),
    "Oxford Pets": (["x images/{city}_{n}.jpg", "y annotations/trimaps/{city}_{n}.png"], []),
    "DRIVE": (
        ["x DRIVE/training/images/{n:02}_training.tif", "y DRIVE/training/1st_manual/{n:02}_manual1.gif"],
        ["mask DRIVE/training/mask/{n:02}_training_mask.gif", "photo DRIVE/test/images/{n:02}_test.tif"],
    ),
    "ISIC": (
        [
            "x ISIC-2017_Training_Data/ISIC_{n:07}.jpg ISIC-2017_Validation_Data/ISIC_{n:07}.jpg",
            "y ISIC-2017_Training_Part1_GroundTruth/ISIC_{n:07}_segmentation.png "
            "ISIC-2017_Validation_Part1_GroundTruth/ISIC_{n:07}_segmentation.png",
        ],
        ["drawn ISIC-2017_Training_Data/ISIC_{n:07}_superpixels.png"],
    ),
    "Carvana": (
        ["x train/{odd}_{n:02}.jpg", "y train_masks/{odd}_{n:02}_mask.gif"],
        ["photo train_hq/{odd}_{n:02}.jpg", "photo test/0{odd}_01.jpg"],
    ),
    "LGG": (["x k/TCGA_{city}/TCGA_{city}_{n}.tif", "y k/TCGA_{city}/TCGA_{city}_{n}_mask.tif"], []),
    "DeepGlobe": (["x train/{n}_sat.jpg", "y train/{n}_mask.png"], ["photo valid/9{n}_sat.jpg"]),
    "Roboflow": (
        [
            "x train/a{n}_jpg.rf.{odd}.jpg valid/a{n}_jpg.rf.{odd}.jpg",
            "y train/a{n}_jpg.rf.{odd}_mask.png valid/a{n}_jpg.rf.{odd}_mask.png",
        ],
        [],
    ),
    "Label Studio": (["x images/{n}.jpg", "y export/task-{n}-annotation-{odd}-by-1-tag-Cat-0.png"], []),
    "tiles with the same names": (["x Tile{n}/images/part_1.jpg", "y Tile{n}/masks/part_1.png"], []),
    "videos": (["x JPEGImages/480p/v{n}/00000.jpg", "y Annotations/480p/v{n}/00000.png"], []),
    "no telling words": (["x bilder/{n}.png", "y klassen/{n}.png"], []),
    "old masks beside": (["x images/{n}.jpg", "y masks/{n}.png"], ["mask masks_old/{n}.png"]),
    "both eyes": (["x images/7{n}_{city}.jpg", "y masks/7{n}_{city}.png"], ["drawn viz/7{n}_{city}.png"]),
    "RGB-D": (["x rgb/{n}.png", "y labels/{n}.png"], ["depth depth/{n}.png"]),
    "RGB-D for depth": (["x rgb/{n}.png", "depth depth/{n}.png"], ["mask labels/{n}.png"], DEPTH),
    "NYU": (["x data/nyu2_train/{city}_out/{n}.jpg", "depth data/nyu2_train/{city}_out/{n}.png"], [], DEPTH),
    "NYU for BTS": (["x sync/{city}/rgb_{n:05}.jpg", "depth sync/{city}/sync_depth_{n:05}.png"], [], DEPTH),
    "DIV2K": (
        [
            "x DIV2K_train_LR_bicubic/X2/{n:04}x2.png DIV2K_valid_LR_bicubic/X2/{n:04}x2.png",
            "x16 DIV2K_train_HR/{n:04}.png DIV2K_valid_HR/{n:04}.png",
        ],
        ["x4 DIV2K_train_LR_bicubic/X4/{n:04}x4.png DIV2K_valid_LR_bicubic/X4/{n:04}x4.png"],
        DOUBLED,
    ),
    "Decathlon": (
        ["scan imagesTr/la_{n:03}.nii", "ids labelsTr/la_{n:03}.nii"],
        ["scan imagesTs/la_9{n}.nii"],
    ),
    "nnU-Net": (
        ["scan imagesTr/c_{n:03}_0000.nii", "scan imagesTr/c_{n:03}_0001.nii", "ids labelsTr/c_{n:03}.nii"],
        ["scan imagesTs/c_9{n}_0000.nii"],
        Wanted("masks", {"x": 2}),
    ),
    "BraTS": (
        [
            *(
                f"scan TrainingData/B_{{n:03}}/B_{{n:03}}_{each}.nii"
                for each in ("flair", "t1", "t1ce", "t2")
            ),
            "ids TrainingData/B_{n:03}/B_{n:03}_seg.nii",
        ],
        ["scan ValidationData/V_{n:03}/V_{n:03}_flair.nii"],
        Wanted("masks", {"x": 4}),
    ),
    "KiTS": (["scan case_{n:05}/imaging.nii", "ids case_{n:05}/segmentation.nii"], []),
    "LiTS": (["scan volume-{n}.nii", "ids segmentation-{n}.nii"], []),
    "BTCV": (["scan Training/img/img{n:04}.nii", "ids Training/label/label{n:04}.nii"], []),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_public_layout_is_understood_unchanged(find, name):
    rows, beside, wanted, *_ = (*LAYOUTS[name], MASKS)
    layout = find(files := made(rows + beside), wanted)
    assert pairs(layout) == expected(rows)
    # What `datasets show` prints can be written into a job.
    again = find(files, wanted, input=tuple(layout.roles.inputs["x"]), label=layout.roles.label)
    assert again.splits == layout.splits


VOC = {
    **{f"VOC2012/JPEGImages/2007_{n:06}.jpg": PHOTO for n in range(9)},
    **{f"VOC2012/Segmentation{kind}/2007_{n:06}.png": MASK for n in range(5) for kind in ("Class", "Object")},
    "VOC2012/ImageSets/Main/train.txt": b"2007_000000\n2007_000004\n",
    "VOC2012/ImageSets/Main/cat_train.txt": b"2007_000008 -1\n",
    "VOC2012/ImageSets/Segmentation/val.txt": b"2007_000003\n",
    "VOC2012/ImageSets/Segmentation/trainval.txt": b"2007_000000\n2007_000001\n2007_000002\n2007_000003\n",
}
VOC_LIST = "VOC2012/ImageSets/Segmentation/train.txt"


@pytest.mark.parametrize(
    "text",
    [
        b"2007_000000\n2007_000002\n",
        "\ufeff2007_000000 \r\n\r\n2007_000002".encode(),
        "2007_000000\r\n2007_000002\r\n".encode("utf-16"),
        b"/JPEGImages/2007_000000.jpg /SegmentationClass/2007_000000.png\nJPEGImages\\2007_000002.JPG x\n",
    ],
)
def test_voc_trains_on_its_list(find, text):
    assert pairs(find({**VOC, VOC_LIST: text})) == {
        split: {
            (f"VOC2012/JPEGImages/2007_{n:06}.jpg", f"VOC2012/SegmentationClass/2007_{n:06}.png") for n in own
        }
        for split, own in (("train", (0, 2)), ("validation", (3,)))
    }


def test_what_has_no_partner_is_refused_unless_the_job_skips_it(find):
    assert len(find(VOC).splits["train"]) == 3
    with pytest.raises(tapwise.InputError, match=r"train\.txt lists '2007_000007', which.*skip_unpaired"):
        find({**VOC, VOC_LIST: b"2007_000000\n2007_000007\n"})
    unlisted = {name: data for name, data in VOC.items() if not name.endswith(".txt")}
    with pytest.raises(tapwise.InputError, match=r"2007_000005\.jpg has no file of the same name.*3 more"):
        find(unlisted)
    assert len(find(unlisted, skip_unpaired=True).splits["train"]) == 5
    files = made(LAYOUTS["nnU-Net"][0])
    with pytest.raises(tapwise.InputError, match=r"c_002_0000\.nii: .*there is _0000"):
        find({name: data for name, data in files.items() if "002_0001" not in name}, LAYOUTS["nnU-Net"][2])


@pytest.mark.parametrize(
    "rows",
    [
        ["x Image_{n:02}L.jpg", "y Image_{n:02}L_1stHO.png", "y Image_{n:02}L_2ndHO.png"],
        ["x JPEGImages/{n}.jpg", "y SegmentationClass/{n}.png", "y SegmentationClassAug/{n}.png"],
        ["x images/{n}.jpg", "y masks/{n}.png", "y gt/{n}.png"],
        ["x day/{n}.png", "x night/{n}.png", "y masks/{n}.png"],
    ],
)
def test_each_answer_that_an_ambiguous_layout_offers_works(find, rows):
    with pytest.raises(tapwise.InputError, match="say which files") as caught:
        find(made(rows))
    offered = re.findall(r'`input: "(.*?)"` with `label: "(.*?)"`', str(caught.value))
    found = [pairs(find(made(rows), input=x, label=y)) for x, y in offered]
    choices = [[rows[0], rows[2]], [rows[1], rows[2]] if rows[1][0] == "x" else rows[:2]]
    assert len(found) == 2
    assert all(expected(choice) in found for choice in choices)


@pytest.mark.parametrize(
    "fields",
    [
        {"label": "*_labelIds.png"},
        {"input": "leftImg8bit"},
        {"input": "./leftImg8bit/train/", "label": "gtFine/train/*/*_gtFine_labelIds.png"},
        {"input": "leftimg8bit/**/*.png", "label": "gtFine\\**\\*labelIds*"},
    ],
)
def test_patterns_as_people_write_them(find, fields):
    rows, beside = LAYOUTS["Cityscapes"]
    assert pairs(find(made(rows + beside), **fields)) == expected(rows)
    with pytest.raises(tapwise.InputError, match=r"label: 'gtfin' matches no training file.*'gtFine'"):
        find(made(rows), label="gtfin")


def test_a_mask_is_not_given_to_another_case_with_its_number(find):
    rows = ["x images/ulm_{n}.jpg", "y masks/ulm_{n}.png"]
    files = made([*rows, "photo images/scan_{n}.jpg"])
    with pytest.raises(tapwise.InputError, match=r"scan_1\.jpg has no file of the same name") as caught:
        find(files)
    assert pairs(find(files, input=re.search(r'`input: "(.*?)"`', str(caught.value))[1])) == expected(rows)


def test_scenes_that_are_named_like_splits_all_train(find):
    scenes = ("test_track", "train_station")
    rows = [row for s in scenes for row in (f"x images/{s}/{{n}}.jpg", f"y masks/{s}/{{n}}.png")]
    assert pairs(find(made(rows))) == {"train": expected(rows[:2])["train"] | expected(rows[2:])["train"]}


def test_pictures_beside_the_class_folders_are_said_to_be_left_out(find):
    notes = find(made(["x train/{city}/{n}.jpg", "x new/{n}.jpg"]), CLASSES).notes
    assert "Left out: 4 pictures outside the training set's class folders, such as new/1.jpg." in notes


def test_one_pair_by_chance_is_no_dataset(find):
    """As in the Data Science Bowl of 2018, which has a mask for each nucleus."""
    random, files = np.random.default_rng(0), made(["x {odd}/images/{odd}.png"])
    files |= {f"{case}/masks/{random.bytes(8).hex()}.png": MASK for case in names_of("{odd}", TRAIN) * 4}
    with pytest.raises(tapwise.InputError, match="no files of the dataset pair up"):
        find(files)


ROWS = [(n, ("ulm", "bonn")[n % 2]) for n in TRAIN]


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        (["x set/train/{city}/{n}.jpg set/val/{city}/{n}.jpg"], {}),
        (["x seg_train/seg_train/{city}/{n}.jpg", "x seg_pred/seg_pred/{n}.jpg"], {}),
        (["x train/{city}/images/{n}.JPEG"], {}),
        (["x {city}/train/{n}.jpg {city}/val/{n}.jpg"], {}),
        (["x train/{city}.{n}.jpg", "x test1/{n}.jpg"], {}),
        (
            ["x train/{n}.jpg", "x test/9{n}.jpg"],
            {"labels.csv": "id,breed\n" + "".join(f"{n},{c}\n" for n, c in ROWS)},
        ),
        (
            ["x all/{n}.jpg"],
            {"train.csv": "Pets;;\r\nage;Label;file\r\n" + "".join(f'9;"{c}";{n}.jpg\r\n' for n, c in ROWS)},
        ),
        (
            ["x all/{n}.jpg"],
            {"truth.csv": "image,ulm,bonn\n" + "".join(f"{n},{1 - n % 2}.0,{n % 2}.0\n" for n in TRAIN)},
        ),
    ],
)
def test_a_pictures_class_comes_from_its_folder_its_name_or_a_table(find, rows, texts):
    found = pairs(find(made(rows, texts), CLASSES))
    templates = zip(("train", "validation"), rows[0].split()[1:], (TRAIN, VALIDATION), strict=False)
    assert found == {
        s: {*zip(names_of(t, own), names_of("{city}", own), strict=True)} for s, t, own in templates
    }


def test_masks_beside_a_classifiers_pictures_are_left_out(find):
    for rows in (
        ["x16 images/{city}_{n}.jpg", "y annotations/trimaps/{city}_{n}.png"],
        ["x16 {city}/images/{n}.png", "y {city}/masks/{n}.png"],
    ):
        own = zip(names_of(rows[0].split()[1], TRAIN), names_of("{city}", TRAIN), strict=True)
        assert pairs(find(made(rows), CLASSES)) == {"train": {*own}}
    for kind in ("x16", "y"):
        faces = made([f"{kind} mask/{{n}}.png", f"{kind} bare/{{n}}.png"])
        assert find(faces, CLASSES).class_names == ["bare", "mask"]


def test_a_table_of_numbers_is_neither_a_split_nor_a_legend(find, read):
    rows = ["x images/{n}.png", "y masks/{n}.png"]
    for name in ("train_log.csv", "val_metrics.csv"):
        assert pairs(find(made(rows, {name: "epoch,loss\n1,0.5\n2,0.4\n"}))) == expected(rows)
    files = made(rows, {"labels.csv": "id,label\n0,dog\n1,dog\n2,cat\n3,cat\n10,dog\n"})
    batch = read(model(output={"classes": ["background", "cat", "dog"]}), files)[0]
    assert (batch["label:label"] == IDS).all()


def test_a_table_in_another_encoding_is_refused(find):
    files, table = made(["x {n}.jpg"]), "id,class\n1,café\n2,a b\n3,a\xa0b\n10,café\n"
    assert find(files | {"labels.csv": table.encode()}, CLASSES).class_names == ["a b", "café"]
    with pytest.raises(tapwise.InputError, match=r"labels\.csv: the class.*save the file as UTF-8"):
        find(files | {"labels.csv": table.encode("cp1252")}, CLASSES)


def test_a_class_may_be_named_like_a_split(find):
    for folder in ("", "train/"):
        files = {f"{folder}{name}/1.png": PHOTO for name in ("bus", "test_tube", "train")}
        assert find(files, CLASSES).class_names == ["bus", "test_tube", "train"]


def test_modalities_and_named_inputs_reach_the_model_in_order(read):
    first, second = noise(8, 8, 8), noise(8, 8, 8) + 1
    files = {"imagesTr/a_0001.nii": volume(second), "imagesTr/a_0000.nii": volume(first)}
    (batch,) = read(model("modalities"), files | {"labelsTr/a.nii": KINDS["ids"]})
    assert (batch["x"][0] == [first, second]).all()
    files = {"a/t1.nii": volume(first), "a/t2.nii": volume(second), "a/seg.nii": KINDS["ids"]}
    (batch,) = read(model("modalities"), files, input=["t2.nii", "t1.nii"])
    assert (batch["x"][0] == [second, first]).all()
    black = saved(Image.new("RGB", (8, 8)))
    (batch,) = read(model("stereo"), {"right/a.png": black, "left/a.png": PHOTO, "masks/a.png": MASK})
    assert (batch["left"].any(), batch["right"].any()) == (True, False)


def test_a_dicom_series_is_one_case(read):
    scan = decode(slices := dicom.series(), "", Input(size=(8, 8, 8), window=(0, 1)), 1, 1 << 20)
    files = {f"scans/{case}/IM{n}": data for case in "ab" for n, data in enumerate(slices)}
    files |= {f"labels/{case}.nii": volume(np.uint8(scan.values > 3000), scan.nifti.affine) for case in "ab"}
    (batch,) = read(model("volume", fit="tile", window=[0, 6000]), files)
    assert len(batch["x"]) == 2
    assert (batch["label:label"] == (batch["x"][:, 0] > 0.5001)).all()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nsky:0,0,0::\nroad:128,0,0::\ntall tree:0,128,0::\n",
        ),
        ("class_dict.csv", "name,r,g,b\r\nsky, 0, 0, 0\r\nroad, 128, 0, 0\r\ntall tree, 0, 128, 0\r\n"),
        ("label_colors.txt", "0 0 0\tsky\n128 0 0\troad\n0 128 0\t\ttall tree\n"),
    ],
)
def test_colour_masks_follow_the_datasets_legend(tmp_path, read, name, text):
    files = {"JPEGImages/a.png": PHOTO, "SegmentationClass/a.png": KINDS["drawn"], name: text.encode()}
    assert (read(model(), files)[0]["label:label"][0] == IDS).all()
    assert Job(tmp_path, model(), files).plan.parts.class_names == ["sky", "road", "tall tree"]
    (batch,) = read(model(output={"classes": ["Tall Tree", "road", "sky"]}), files)
    assert (batch["label:label"][0] == 2 - IDS).all()
    with pytest.raises(tapwise.InputError, match=f"{name} gives the masks' colours the classes 'sky'"):
        read(model(output={"classes": ["a", "b", "c"]}), files)


def test_show_gives_the_same_for_a_folder_and_for_its_upload(tmp_path, serve):
    void = paletted(np.where(IDS == 2, 255, IDS), [*range(256), *range(256), *range(256)])
    files = {
        **VOC,
        "VOC2012/SegmentationClass/2007_000003.png": void,
        "private.csv": b"a,b\n",
        "notes.txt": b"!",
    }
    for name, data in files.items():
        (path := tmp_path / "voc" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def show(*arguments):
        return CliRunner().invoke(app, ["datasets", "show", *arguments], catch_exceptions=False).stdout

    report, counts = json.loads(show(str(tmp_path / "voc"), "--json")), np.bincount(IDS.ravel())
    assert {name: split["count"] for name, split in report["splits"].items()} == {"train": 3, "validation": 1}
    assert [(each["value"], each["pixels"], *each["files"].values()) for each in report["classes"]] == [
        ("0", 4 * counts[0], 3, 1),
        ("1", 4 * counts[1], 3, 1),
        ("2", 3 * counts[2], 3, 0),
        ("255", counts[2], 0, 1),
    ]
    assert 'input: "JPEGImages"\nlabel: "SegmentationClass"' in show(str(tmp_path / "voc"))
    _, api = serve(tmp_path / "data")
    with tapwise.Client(url := str(api.base_url)) as client:
        dataset = client.upload_dataset(tmp_path / "voc")
    assert json.loads(show(dataset, "--url", url, "--json")) == report
    stored = (tmp_path / "data/store/datasets" / dataset).read_bytes()
    assert (b"val.txt" in stored, b"private.csv" in stored, b"notes.txt" in stored) == (True, False, False)


@pytest.mark.parametrize("scenes", [1, 2, 3, 5])
@pytest.mark.parametrize(
    "templates",
    [
        "leftImg8bit/train/{s}/{s}_{n:06}_19_leftImg8bit.png gtFine/train/{s}/{s}_{n:06}_19_gtFine_*.png",
        "{s}/rgb/{s}_{n:03}.png {s}/gt/{s}_{n:03}_*.png",
        "images/{s}/{n:03}.png annotations/{s}/{n:03}_*.png",
    ],
)
def test_a_few_scenes_whose_frames_are_numbered_alike_do_not_pair_with_each_other(find, templates, scenes):
    files, wanted = {}, set()
    for s, n in product(["ulm", "bonn", "jena", "kiel", "hof"][:scenes], range(9)):
        x, y = templates.format(s=s, n=n).split()
        kinds = {"labelIds": MASK, "instanceIds": MASK, "color": KINDS["drawn"]}
        files |= {x: PHOTO} | {y.replace("*", kind): data for kind, data in kinds.items()}
        wanted.add((x, y.replace("*", "labelIds")))
    assert pairs(find(files)) == {"train": wanted}
