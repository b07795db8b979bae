"""What a report says about a function."""

import json
import re
from html.parser import HTMLParser

import pytest
import torch

import compilebackend
from compilebackend.cpu_kernels.routes import matmul as library_matmul
from compilebackend.tools.explain import picture
from compilebackend.tools.explain.facts import StepFacts


def pipeline_of_three(x, weight):
    hidden = torch.relu(x + 1) @ weight
    return (hidden - hidden.mean(0)).softmax(-1).mode()


def steps_of(report, kind=None):
    steps = [step for graph in report.to_dict()["graphs"] for step in graph["steps"]]
    return [step for step in steps if kind in (None, step["kind"])]


def test_each_step_has_its_operators_lines_bytes_and_code():
    report = compilebackend.explain(pipeline_of_three, torch.randn(256, 128), weight=torch.randn(128, 256))
    first, product, *_, last = steps = steps_of(report)
    assert first["operators"] == ["aten.add.Tensor", "aten.relu.default"]
    assert first["lines"][0].startswith(__file__) and first["lines"][0].endswith("relu(x + 1) @ weight")
    assert first["bytes"] == 2 * 256 * 128 * 4
    assert "define" in first["code"] and "for i0 < 32768" in first["loops"]
    assert (product["kind"], product["after"], product["bytes"]) == ("library", [0], 4 * 256 * 512)
    assert (last["kind"], last["name"], last["after"]) == ("aten", "aten.mode", [len(steps) - 2])
    (graph,) = report.to_dict()["graphs"]
    assert graph["refused_fusions"] and graph["cuda_graphs"] is None and "def call" in graph["program"]
    text = str(report)
    for fact in (first["name"], first["lines"][0], "262 kB", last["reason"], "Not fused", "for i0 < 32768"):
        assert fact in text
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()


def test_the_backward_is_reported_without_touching_gradients():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    report = compilebackend.explain(model, torch.randn(2, 4))
    assert [graph.role for graph in report.graphs] == ["forward", "backward"]
    assert report.name == "Sequential" and model[0].weight.grad is None


def test_what_has_run_already_is_compiled_again_with_its_own_options():
    compiled = torch.compile(lambda x: torch.rand_like(x) + x, backend="cb", options={"rng": "fused"})
    compiled(x := torch.ones(8))
    for _ in range(2):
        assert "aten.rand_like" not in [
            step["name"] for step in steps_of(compilebackend.explain(compiled, x))
        ]
    assert (
        steps_of(compilebackend.explain(lambda x: torch.rand_like(x) + x, x))[0]["name"] == "aten.rand_like"
    )


@pytest.mark.long  # it imports Inductor
def test_a_module_wrapped_for_inductor_is_explained_for_cb():
    report = compilebackend.explain(torch.compile(torch.nn.Sequential(torch.nn.Tanh())), torch.ones(3))
    assert report.name == "Sequential" and [step["name"] for step in steps_of(report)] == ["cb_tanh"]


def test_graph_breaks_name_their_line(capsys):
    def noisy(x):
        y = x.sin()
        print("between")
        return y.cos()

    report = compilebackend.explain(noisy, torch.ones(3))
    (found,) = report.graph_breaks
    assert len(report.graphs) == 2 and "print" in found.reason and found.line.endswith('print("between")')
    assert capsys.readouterr().out == "between\n"


def test_a_break_that_leaves_a_whole_frame_uncompiled_is_reported():
    def looping(x):
        for _ in range(2):
            x = x.sin()
            torch._dynamo.graph_break()
        return x

    report = compilebackend.explain(looping, torch.ones(3))
    assert not report.graphs and "graph_break" in " ".join(each.reason for each in report.graph_breaks)


def test_an_inferred_fake_kernel_is_reported_each_time():
    @torch.library.custom_op("explained::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    for _ in range(2):
        report = compilebackend.explain(lambda x: halve(x) + 1, torch.ones(3))
        (fake,) = report.fakes
        assert fake.operator == "explained::halve" and "register_fake" in fake.snippet
        assert fake.description in str(report) and not report.warnings


def test_a_named_target_shows_triton_code_registers_and_captures():
    pytest.importorskip("triton")

    def fn(x, scale):
        y = (x * torch.tensor([1.0, 2.0] * 64) * scale).sin() @ x.t()
        return y + torch.arange(256, device=x.device) * y[0].nonzero().sum()

    compiled = torch.compile(fn, backend="cb", fullgraph=True, dynamic=True, mode="reduce-overhead")
    report = compilebackend.explain(compiled, torch.randn(256, 128), 0.5, target="sm_90")
    kernels = [step for step in steps_of(report, "kernel") if step["device"] == "cuda:0"]
    assert {"aten.sin.default", "aten.add.Tensor"} <= {name for step in kernels for name in step["operators"]}
    for step in kernels:
        assert "@triton.jit" in step["code"] and step["binary"]["registers"] > 0
        assert step["binary"]["spilled_bytes"] == 0
    capture = report.graphs[0].cuda_graphs
    captured = {step["name"]: step["captured"] for step in steps_of(report)}
    assert capture.segments and captured["aten.mm"] and not captured["aten.nonzero"]
    assert any("data-dependent size" in skip and __file__ in skip for skip in capture.skips)
    assert re.search(r"\d+ registers, 0 B spilled", str(report)) and "tl.store" in str(report)


def test_a_gpu_that_is_present_needs_no_target(cuda):
    (step,) = steps_of(compilebackend.explain(torch.nn.GELU(), torch.randn(64, device=cuda)))
    assert "@triton.jit" in step["code"] and step["binary"]["registers"] > 0


def test_a_target_that_is_a_tensor_goes_to_the_function():
    report = compilebackend.explain(torch.nn.MSELoss(), torch.ones(3), target=torch.zeros(3))
    assert report.target is None and steps_of(report, "kernel")


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="function or a module, not Tensor"):
        compilebackend.explain(torch.ones(1))
    with pytest.raises(ValueError, match=r"sm_9\b"):
        compilebackend.explain(torch.sin, torch.ones(1), target="sm_9")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


MARKUP = "</pre><img src=x onerror=alert(1)>{{ 7 * 7 }}\"'''\x1b[2J"


def test_the_page_stands_alone_and_the_users_text_stays_text(tmp_path, device):
    source = tmp_path / "a<b>'.py"
    source.write_text(f"def fn(x):\n    return x.sin().mode()[0] * 2  # {MARKUP}\n")
    exec(compile(source.read_text(), str(source), "exec"), scope := {})
    scope["fn"].__name__ = "<script>alert(1)</script>"
    report = compilebackend.explain(scope["fn"], torch.randn(64, device=device))
    report.save_html(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert {"svg", "rect", "path"} <= page.tags and not {"script", "img", "link"} & page.tags
    assert MARKUP in page.text and report.name in page.text
    links = {value for name, value in page.attributes if name in ("href", "src")}
    assert len(links) == 3 and links <= {f"#{value}" for name, value in page.attributes if name == "id"}
    assert "\x1b" not in str(report)


def test_boxes_never_overlap_and_lie_below_their_sources():
    sources = [(), *[(0,)] * 9, (1, 9), (), (0, 10)]
    drawn = picture.draw(
        [StepFacts("kernel", "k", "cpu", ("aten.add",), (), 0, after=each) for each in sources]
    )
    assert len({(box.x, box.y) for box in drawn.boxes}) == len(sources) and len(drawn.edges) == 13
    for box in drawn.boxes:
        assert all(drawn.boxes[source].y < box.y for source in box.step.after)
        assert box.x + picture.BOX_WIDTH <= drawn.width and box.y + picture.BOX_HEIGHT <= drawn.height


def test_work_that_a_matmul_absorbs_is_reported(monkeypatch):
    monkeypatch.setattr(library_matmul, "has_routine", lambda dtype: True)
    fn = lambda x, w: torch.nn.functional.gelu(x @ w) + x
    report = compilebackend.explain(fn, torch.randn(128, 256), torch.randn(256, 256))
    (step,) = report.to_dict()["graphs"][0]["steps"]
    assert step["name"].startswith("cb_matmul") and "define" in step["code"]
    assert "aten.gelu.default" in step["operators"] and "aten.gelu.default" in str(report)


def test_a_function_compiled_with_another_backend_is_pointed_out():
    report = compilebackend.explain(torch.compile(torch.nn.ReLU(), backend="eager"), torch.ones(3))
    assert "another backend" in str(report)


@pytest.mark.parametrize("target", ["sm_86", "sm_89", "sm_120"])
def test_code_for_a_desktop_gpu(target):
    pytest.importorskip("triton")
    report = compilebackend.explain(lambda x: x.softmax(-1), torch.randn(64, 256), target=target)
    (step,) = report.to_dict()["graphs"][0]["steps"]
    assert step["binary"]["registers"] and not step["binary"]["spilled_bytes"]
