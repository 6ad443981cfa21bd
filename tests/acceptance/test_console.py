"""The console in headless Chromium, on a real server and worker."""

import io
import re
import zipfile

import nibabel
import numpy as np
import psutil
import pytest
import sqlalchemy as sa
import torch
from playwright.sync_api import expect, sync_playwright

import tapwise
from tapwise.demo.pictures import discs
from tapwise_export.hardware import devices, leases
from tapwise_server.jobs.records import Attempt
from tapwise_server.jobs.services import Services
from tapwise_server.jobs.transitions import Transitions
from tapwise_server.jobs.worker_registry import WorkerInfo
from tapwise_server.process import Server
from tapwise_server.settings import Settings
from tapwise_server.store.checkpoints import Checkpoints
from tests.support import console, dicom
from tests.support.cluster import Api, Cluster, command
from tests.support.console import (
    LONG,
    MARKUP,
    downloaded,
    drop,
    fact,
    look_at,
    pixel,
    press,
    stripes,
)
from tests.support.pictures import AFFINE, nifti, opened, saved, sideways
from tests.support.services import eventually, program

pytestmark = pytest.mark.acceptance
TOKEN = "a-token-for-this-test"
COLOURS = "colours (v2)"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=120_000)


class Site:
    """A server with the models of `console.models`, and a worker that a test may kill."""

    def __init__(self, url, settings, bundles, cluster):
        self.url, self.bundles, self.cluster, self.worker = url, bundles, cluster, None
        self.api, self.client, self.services = Api(url), tapwise.Client(url), Services(settings)

    def start_worker(self):
        if self.worker is None:
            self.worker = self.cluster.worker("--target", "cpu", TAPWISE_LEASE_SECONDS="8")

    def kill_worker(self):
        if self.worker is not None:
            process = psutil.Process(self.worker.pid)
            for member in (process, *process.children(recursive=True)):
                member.kill()
            self.worker = None

    def push(self, bundle, name):
        self.api.push(self.bundles[bundle], name, compile=False)

    def train(self, **recipe):
        x, y = discs(16, 8)
        return self.client.train(
            f"{LONG}@1", self.client.upload_dataset({"x": x, "y": y}), loss="cross_entropy", **recipe
        )


@pytest.fixture(scope="module")
def running_site(tmp_path_factory, export_once):
    torch.manual_seed(0)
    bundles = {
        name: export_once(f"console/{name[:20]}", model, *sample, formats=["onnx"], processing=processing)
        for name, (model, sample, processing) in console.models().items()
    }
    folder = tmp_path_factory.mktemp("console")
    settings = Settings(data_dir=folder / "data", port=0, worker=False, new_shapes="wait")
    with (
        Server(settings).in_background() as url,
        Cluster({"TAPWISE_DATA_DIR": str(settings.data_dir)}, folder) as cluster,
    ):
        site = Site(url, settings, bundles, cluster)
        with site.api, site.client:
            for name in bundles.keys() - {"swapped", "smaller"}:
                site.push(name, name)
            yield site
        site.services.store.database.engine.dispose()


@pytest.fixture
def site(running_site):
    running_site.start_worker()
    yield running_site
    for job in running_site.client.jobs():
        if job.data["kind"] == "train" and not job.data["finished_at"]:
            job.cancel()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    """Fails the test on a script's error, a broken content policy or a request to anywhere else."""
    with browser.new_context(viewport=console.WIDE) as context:
        context.set_default_timeout(120_000)
        opened, faults = context.new_page(), []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.on("dialog", lambda dialog: faults.append(dialog.dismiss()))
        opened.on("console", lambda line: faults.extend([line.text] * ("Content Security" in line.text)))
        opened.on("request", lambda r: faults.extend([r.url] * ("://127.0.0.1:" not in r.url)))
        yield opened
        assert faults == []


@pytest.fixture
def photo(tmp_path):
    stripes()[0].save(path := tmp_path / "street.v2.png")
    return path


def legend(page):
    expect(items := page.get_by_role("list", name="Legend").get_by_role("listitem")).not_to_have_count(0)
    return [" ".join(text.split()) for text in items.all_inner_texts()]


def test_an_empty_server_its_tokens_and_its_outages(page, tmp_path):
    main, notice = page.locator("main"), page.locator("#notice")
    settings = Settings(data_dir=tmp_path, port=0, worker=False, token=TOKEN)
    page.clock.install()
    with (
        Server(settings).in_background() as url,
        Api(url, headers={"Authorization": f"Bearer {TOKEN}"}) as api,
    ):
        secret = api.ok("POST", "tokens", json={"name": "brief", "scopes": ["train"]})["token"]
        page.goto(url)
        for token, answer in (
            ("wrong", "not known here"),
            (secret, f"tapwise push resnet --wait --url {url}"),
        ):
            expect(page.get_by_label("Token")).to_be_focused()
            look_at(page, "sign-in")
            page.keyboard.type(f"{token}\n")
            expect(main).to_contain_text(answer)
        for name, text in (
            ("Jobs", "tapwise train"),
            ("Try", "tapwise export"),
            ("Workers", "tapwise worker"),
        ):
            press(page, name)
            expect(main).to_contain_text(text)
            look_at(page, f"empty-{name}")

        api.ok("DELETE", "tokens/brief")
        expect(main.get_by_role("alert")).to_contain_text("revoked")
        page.keyboard.type(f"{TOKEN}\n")
        expect(main).to_contain_text("No worker is alive")

        stalled = []
        page.route("**/api/v1/workers*", lambda route: stalled.append(route))
        while not stalled:
            page.wait_for_timeout(100)
        page.clock.fast_forward(20_000)
        expect(notice).to_contain_text("timed out")
        page.unroute_all(behavior="ignoreErrors")
        expect(notice).to_be_hidden()

        page.goto(f"{url}/#/jobs/{MARKUP}")
        expect(main.get_by_role("alert")).to_contain_text(MARKUP)
        press(page, "Models")
        expect(main).to_contain_text("No models yet")
    expect(notice).to_have_text("The server does not answer.")
    look_at(page, "away")


def test_classes_lie_on_the_photo_with_their_names_and_shares(page, site, tmp_path):
    (path := tmp_path / f"{MARKUP}.v2.tiff").write_bytes(
        sideways(stripes()[0], "tiff")
    )  # no browser reads it
    page.goto(f"{site.url}/#/try/{COLOURS}")
    drop(page, path)
    assert legend(page) == [f"{MARKUP} 50.0%", "green 33.3%", f"{LONG} 16.7%"]
    look_at(page, "try-classes")
    for opacity, colour in (("0", [0, 255, 0]), ("0.5", [64, 128, 0]), ("1", [128, 0, 0])):
        page.get_by_label("Opacity").fill(opacity)
        assert pixel(page, 0.7, 0.5) == pytest.approx(colour, abs=2)
    page.get_by_label("Show green").uncheck()
    assert pixel(page, 0.7, 0.5) == [0, 255, 0]
    name, content = downloaded(page, "Save as .png")
    assert name.endswith("onerror=alert(1)_.v2-result.png")
    np.testing.assert_array_equal(opened(content), stripes()[1])
    assert downloaded(page, "Save the picture")[0].endswith(".v2-overlay.png")


def test_depth_is_in_colour_and_the_file_stays_for_the_next_model(page, site, photo):
    page.goto(f"{site.url}/#/try/depth")
    drop(page, photo)
    page.get_by_label("Opacity").fill("1")
    assert (pixel(page, 0.1, 0.5), pixel(page, 0.9, 0.5)) == ([250, 250, 165], [10, 5, 40])
    assert page.get_by_role("group", name="Legend").inner_text().split() == ["1", "2", "3"]
    look_at(page, "try-depth")

    page.get_by_label("Model").select_option("stats")
    shares = torch.tensor([1 / 2, 1 / 3, 1 / 6]).mul(4).softmax(0)
    expect(best := page.get_by_role("listitem").first).to_contain_text(MARKUP)
    assert float(best.inner_text().split()[-1].rstrip("%")) == pytest.approx(100 * shares[0].item(), abs=0.3)
    assert downloaded(page, "Save as .json")[0] == "street.v2-result.json"
    look_at(page, "try-labels")

    page.get_by_label("Model").select_option("detector")
    assert legend(page) == [f"{MARKUP} 90.0%", "dog 60.0%"]
    assert (pixel(page, 0.25, 24 / 32), pixel(page, 0.7, 12 / 32)) == ([128, 0, 0], [0, 128, 0])
    look_at(page, "try-boxes")
    page.get_by_label("Least score").fill("0.7")
    assert (legend(page), pixel(page, 0.7, 12 / 32)) == ([f"{MARKUP} 90.0%"], [0, 255, 0])


def test_try_says_why_not_and_takes_the_same_file_twice(page, site, photo, tmp_path):
    main = page.locator("main")
    page.goto(f"{site.url}/#/try/{LONG}")
    expect(main).to_contain_text("This model takes tensors, and not files")
    look_at(page, "try-tensors")

    page.get_by_label("Model").select_option(COLOURS)
    (folder := tmp_path / "my photos").mkdir()
    drop(page, folder)
    expect(main.get_by_role("alert")).to_have_text("The folder my photos holds no file.")
    for name in ("a.png", "b.png", ".DS_Store"):
        (folder / name).write_bytes(b"not a picture")
    drop(page, folder)
    expect(main.get_by_role("alert")).to_contain_text(f"tapwise predict '{COLOURS}' 'my photos' -o results")
    expect(main.get_by_role("alert")).to_contain_text("a folder of 2 files")
    drop(page, folder / "a.png")
    expect(main.get_by_role("alert")).to_contain_text(re.compile(r"^a\.png: .*PNG"))

    for widths, share in (((48, 32, 16), "50.0%"), ((72, 12, 12), "75.0%")):
        stripes(widths)[0].save(photo)
        page.set_input_files("[type=file]", photo)
        expect(page.get_by_role("listitem").first).to_contain_text(share)
        expect(page.locator("[type=file]")).to_have_value("")


def test_a_model_of_several_inputs_asks_for_each(page, site, photo, tmp_path):
    stripes((16, 64, 16))[0].save(other := tmp_path / "other.png")
    page.goto(f"{site.url}/#/try/difference")
    page.get_by_label("File for left").set_input_files(photo)
    expect(page.locator("main")).to_contain_text("Now give a file for right")
    page.get_by_label("File for right").set_input_files(other)
    assert (pixel(page, 0.33, 0.5), pixel(page, 0.7, 0.5)) == ([255, 255, 0], [0, 0, 0])
    look_at(page, "try-inputs")


def test_a_volume_is_shown_a_slice_at_a_time(page, site, tmp_path):
    voxels = np.full((20, 24, 16), 200, np.int16)
    voxels[:5, :6, 12] = 1000  # by this affine: at the front, on the patient's right, and near the top
    nibabel.save(nibabel.Nifti1Image(voxels, AFFINE), path := tmp_path / "case.1.nii.gz")
    page.goto(f"{site.url}/#/try/scan")
    drop(page, path)
    assert legend(page) == ["background 99.6%", "lesion 0.4%"]
    expect(page.get_by_label("Slice")).to_have_value("3")
    look_at(page, "try-volume")
    page.get_by_label("Opacity").fill("1")
    assert (pixel(page, 0.1, 0.1), pixel(page, 0.9, 0.1)) == ([128, 0, 0], [51, 51, 51])
    page.get_by_label("Slice").fill("4")
    assert pixel(page, 0.1, 0.1) == [51, 51, 51]
    page.get_by_label("Plane").select_option("Coronal")
    assert pixel(page, 0.1, 3.5 / 16) == [128, 0, 0]
    name, content = downloaded(page, "Save as .nii.gz")
    assert name == "case.1-result.nii.gz"
    np.testing.assert_array_equal(nifti(content).dataobj, voxels > 500)

    (folder := tmp_path / "series.7").mkdir()
    for number, data in enumerate(dicom.series()):
        (folder / f"{number}.dcm").write_bytes(data)
    drop(page, folder)
    expect(page.locator("figcaption")).to_contain_text("series.7")
    name, content = downloaded(page, "Save as .nii.gz")
    assert (name, nifti(content).shape) == ("series.7-result.nii.gz", (40, 34, 4))


def test_two_versions_are_compared_and_one_is_promoted(page, site, tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for name, widths in (("mostly red", (80, 8, 8)), (MARKUP, (8, 44, 44))):
        for folder, image in zip(("images", "masks"), stripes(widths), strict=True):
            image.save(tmp_path / folder / f"{name}.png")
    dataset = site.client.upload_dataset(tmp_path)
    for bundle in (COLOURS, "swapped"):
        site.push(bundle, "roads")
    page.goto(f"{site.url}/#/models/roads/compare/1/2")
    page.get_by_label("Dataset").select_option(dataset)
    look_at(page, "compare-empty")
    press(page, "Evaluate both")
    expect(row := page.get_by_role("row", name=re.compile("^green .* worse"))).to_be_visible()
    first, second = (site.client.scores(f"roads@{number}")[0] for number in (1, 2))
    shown = [float(cell.split()[0]) for cell in row.get_by_role("cell").all_inner_texts()[2:4]]
    assert shown == pytest.approx(
        [each["metrics"]["classes"][1]["iou"] for each in (first, second)], abs=1e-4
    )
    assert shown[0] > 0.8 > 0.1 > shown[1]
    worst = page.locator("[data-key='The worst files'] table").last
    expect(worst.get_by_role("cell").first).to_have_text(f"images/{MARKUP}.png")
    look_at(page, "compare")
    press(page, "Promote version 1")
    expect(page.get_by_role("button", name="Promote version 2")).to_be_visible()
    assert site.api.ok("GET", "models/roads")["latest"] == 1


def test_an_evaluation_names_what_a_classifier_got_wrong(page, site, tmp_path):
    for name, widths in ((MARKUP, (80, 8, 8)), ("green", (8, 80, 8)), (LONG, (8, 80, 8))):
        (tmp_path / name).mkdir()
        stripes(widths)[0].save(tmp_path / name / "a.png")
    page.goto(f"{site.url}/#/jobs/{site.client.evaluate('stats', site.client.upload_dataset(tmp_path)).id}")
    expect(page.get_by_role("row", name="Accuracy 0.6667")).to_be_visible()
    expect(
        page.get_by_role("row", name=re.compile("^green 1 0.6667 . precision 0.5 . recall 1"))
    ).to_be_visible()
    expect(page.locator("[data-key='The worst files'] td").first).to_contain_text(f"{LONG}, taken for green")
    look_at(page, "evaluate")


def test_a_prediction_lists_its_failures_and_is_downloaded(page, site, photo):
    (photo.parent / "broken.png").write_bytes(saved(stripes()[0])[:60])
    job = site.client.predict_dataset(COLOURS, site.client.upload_dataset(photo.parent))
    page.goto(f"{site.url}/#/jobs/{job.id}")
    expect(page.get_by_role("heading", name="1 result, 1 failed")).to_be_visible()
    expect(page.get_by_role("cell").first).to_have_text("broken.png")
    look_at(page, "predict")
    name, content = downloaded(page, "Download the results")
    assert name == f"{COLOURS}-{job.id}.zip"
    np.testing.assert_array_equal(opened(zipfile.ZipFile(io.BytesIO(content)).read(photo.name)), stripes()[1])


def test_a_model_shows_its_traffic_and_its_reports(page, site, photo):
    site.push(COLOURS, "busy")
    for content in (*[photo.read_bytes()] * 5, photo.read_bytes()[:60]):
        site.api.post("/v2/models/busy/infer", content=content)
    page.goto(site.url)
    expect(page.get_by_role("link", name=LONG)).to_be_visible()
    look_at(page, "models")
    press(page, "busy")
    expect(fact(page, "Requests")).to_have_text("6")
    expect(fact(page, "Failed")).to_have_text("1")
    expect(fact(page, "Median")).to_have_text(re.compile(r"^[\d.]+ m?s$"))
    expect(page.get_by_role("img", name="Latency in ms")).to_be_visible()
    look_at(page, "model")
    press(page, "busy@1")
    expect(page.get_by_role("row", name=re.compile("^onnx verified"))).to_be_visible()
    expect(page.get_by_role("row", name=re.compile("^cpu forward input 1×3×32×32.*checked"))).to_be_visible()
    look_at(page, "version")


def test_a_device_names_those_who_hold_its_memory(page, site, tmp_path, monkeypatch):
    monkeypatch.setenv("TAPWISE_LOCK_DIR", str(tmp_path))
    card = devices.virtual_cards(1, "console")[0]._replace(memory=8 << 30)
    registry, worker = site.services.job_queue.worker_registry, WorkerInfo(LONG, "far", 1, [], ["cpu"], [])
    with leases.leased([card], leases.Demand(MARKUP, share=0.25)):
        registry.beat(worker, 600, [card])
        page.goto(f"{site.url}/#/workers")
        expect(shown := page.get_by_role("figure").filter(has_text="on far")).to_contain_text(
            "2.0 GiB of 8.0 GiB"
        )
        expect(shown.get_by_role("listitem").first).to_contain_text(MARKUP)
        expect(page.get_by_role("listitem").filter(has_text="tapwise serve")).to_be_visible()
        look_at(page, "workers")
    registry.beat(worker, 600, [card])
    expect(shown).to_contain_text("0 B of 8.0 GiB")
    registry.beat(worker, 0)


def test_the_best_checkpoint_is_reported_and_marked(page, site):
    x, y = discs(16, 8)
    contrary = site.client.upload_dataset({"x": x, "y": 1 - y})  # so that each step makes it worse
    recipe = {"validation": contrary, "validate_every": 10, "keep": "best", "optimizer": {"lr": 0.01}}
    job = site.train(steps=100, publish="candidate", **recipe)
    result = job.wait()
    last = [event["progress"]["validation"] for event in job.events() if "validation" in event["progress"]][
        -1
    ]
    assert (result["step"] < 100, last["loss"] > 1.1 * result["validation"]["loss"]) == (True, True)
    page.goto(f"{site.url}/#/jobs/{job.id}")
    expect(page.locator(".mark").first).to_have_text(f"published: step {result['step']}")
    expect(legend := page.locator("figcaption .series-1").first).to_contain_text("validation")
    for shown in (legend, fact(page, "Validation loss")):
        assert float(shown.inner_text().split()[-1]) == pytest.approx(result["validation"]["loss"], rel=1e-3)
    look_at(page, "trained")
    assert b"brain.Event" in downloaded(page, "TensorBoard file")[1]


def test_a_resumed_job_keeps_only_the_curves_of_the_surviving_run(page, site):
    """The test plays the worker, since a real one would redo the lost steps before a page could look."""
    job, queue, store = site.train(steps=100, device="tpu"), site.services.job_queue, site.services.store
    worker, info = Transitions(store.database, queue), WorkerInfo("played", "host", 1, [], [], [])
    queue.worker_registry.beat(info, 600)

    def run(attempt, start, stop, loss):
        worker.start(attempt, info.id)
        worker.update(attempt, progress={"step": start, "total": 100, "stage": "compiling"})
        progress = {
            "step": stop,
            "total": 100,
            "losses": [loss] * (stop - start),
            "validation": {"loss": loss},
        }
        worker.update(attempt, progress=progress)

    def steps_drawn(count):
        points = re.compile(rf"^\S+( \S+){{{count - 1}}}$")
        expect(page.locator("[data-key=training] polyline")).to_have_attribute("points", points)

    Checkpoints(store, job.id, sa.select(1)).save({"weight": np.zeros(1)}, {"step": 20}, ["last"])
    run(Attempt(job.id, 1), 0, 50, 9.0)
    page.goto(f"{site.url}/#/jobs/{job.id}")
    expect(status := page.locator(".status")).to_contain_text("Cancelling now loses steps 21 to 50.")
    steps_drawn(50)
    press(page, "Cancel")
    expect(status).to_contain_text("from the checkpoint at step 20, and does steps 21 to 50 again")
    look_at(page, "cancelled")
    press(page, "Resume")
    steps_drawn(20)
    run(Attempt(job.id, 3), 20, 30, 2.0)
    for _ in range(2):
        expect(page.get_by_role("img", name="Loss: training 2, validation 2")).to_be_visible()
        steps_drawn(30)
        page.reload()
    queue.worker_registry.beat(info, 0)


def test_one_click_is_one_action_while_the_page_updates(page, site):
    job, posted = site.train(steps=10**8, checkpoint_every=1000), []
    page.on("request", lambda r: posted.extend([r.url.rpartition("/")[2]] * (r.method == "POST")))
    page.goto(f"{site.url}/#/jobs/{job.id}")
    expect(curve := page.locator("polyline").first).to_be_attached()
    cancel = page.get_by_role("button", name="Cancel").element_handle()
    expect(curve).not_to_have_attribute("points", curve.get_attribute("points"))
    look_at(page, "training")
    cancel.hover()  # the same element, after all those redraws
    page.mouse.down()
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.url.endswith(job.id))
    page.mouse.up()
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_role("button", name="Cancel")).to_be_enabled()
    for button in (page.mouse.down, page.mouse.up):  # the second half of a slow double click
        button(click_count=2)
    expect(page.locator(".status .badge")).to_have_text("running")
    assert posted == ["cancel", "resume"]


def test_a_job_says_what_it_waits_for_and_that_its_worker_is_gone(page, site):
    first = site.train(steps=10**8)
    eventually(lambda: first.refresh().state == "running")
    second = site.train(steps=10**8)
    page.goto(f"{site.url}/#/jobs")
    cells = page.locator(f"tr[data-key='{second.id}']").get_by_role("cell")
    expect(cells.nth(2)).to_contain_text(reason := f"waits for job {first.id} to end")
    expect(cells.nth(1)).to_have_text("cpu")
    look_at(page, "jobs")
    press(page, second.id)
    expect(page.locator("main .callout")).to_contain_text(reason)
    expect(fact(page, "Target")).to_have_text("cpu")
    press(page, first.id)
    expect(page.locator(".status .badge")).to_have_text("running")

    site.kill_worker()
    expect(page.locator(".status .badge")).to_have_text("worker gone")
    expect(page.locator("main .callout code")).to_have_text("tapwise worker --target cpu")
    look_at(page, "worker-gone")
    assert re.search(rf"{first.id} .* cpu .* is gone", command("jobs", "--url", site.url).stdout)


def test_an_alias_says_which_version_answers_and_is_rolled_back_and_removed(page, site, photo):
    def answering():
        answer = site.api.post("/v2/models/staged@live/infer", content=photo.read_bytes())
        return answer.headers["tapwise-model-version"]

    site.push(COLOURS, "staged")
    site.client.alias("staged@1", "live")
    assert answering() == "1"
    site.kill_worker()
    site.push("smaller", "staged")  # a shape that nobody has compiled, and no worker to do it
    page.goto(f"{site.url}/#/models/staged")
    page.get_by_label("Alias").fill("live")
    page.get_by_label("Version").select_option("2")
    press(page, "Set")
    expect(row := page.locator("tr[data-key='@live']")).to_contain_text(
        "Version 1 answers now. Version 2 is loading."
    )
    assert answering() == "1"
    look_at(page, "loading")
    site.start_worker()
    expect(row).to_contain_text("Version 2 answers.")
    assert answering() == "2"
    row.get_by_role("button", name="Roll back to version 1").dblclick()
    expect(row).to_contain_text("Roll back to version 2")
    assert answering() == "1"
    row.get_by_role("button", name="Remove").click()
    expect(page.get_by_role("status")).to_have_text("staged@live is removed. It meant version 1.")
    assert site.api.ok("GET", "models/staged")["aliases"] == {}
