"""Devices, decisions, profiles and explanations, as Python sees them."""

import html.parser
import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pellucid as pel
import pytest


def ones(*shape):
    return pel.asarray(np.ones(shape, np.float32), device="cpu")


def layer(x, w):
    return pel.nn.softmax(pel.nn.gelu(x @ w), axis=-1)


def run_python(code, **switches):
    return subprocess.run(
        [sys.executable, "-c", "import pellucid as pel\n" + code],
        env=os.environ | switches,
        capture_output=True,
        text=True,
        check=False,
    )


def test_a_device_is_one_object_under_every_spelling():
    cpu = pel.device("cpu:0")
    assert cpu.name == "CPU"
    assert cpu in pel.devices()
    assert cpu == pel.device(cpu) == ones(1).device != pel.device("interp")
    assert pel.zeros(2, device=cpu).device == "CPU"
    with pytest.raises(pel.DeviceError, match="The back ends are CUDA, VULKAN, CPU, INTERP"):
        pel.device("abacus")


def test_a_verdict_says_why_and_what_to_do():
    assert pel.device("cpu").feature_verdict("bfloat16").permits
    wgmma = pel.MatrixConfig(64, 128, 16, pel.bfloat16, pel.bfloat16, pel.float32, pel.float32)
    verdict = pel.device("interp").matrix_verdict(wgmma)
    assert (verdict.status, verdict.permits, verdict.kind) == ("unavailable", False, "policy")
    assert "INTERP:sm_90a" in verdict.remedy
    integers = pel.MatrixConfig(3, 5, 7, pel.int8, pel.int8, pel.int32, pel.int32)
    assert pel.device("interp").matrix_verdict(integers).status == "available"


def test_a_memory_limit_fails_one_call():
    x = ones(1 << 20)
    pel.eval(x)
    pel.set_memory_limit(pel.memory("cpu").active + (1 << 20), "cpu")
    try:
        with pytest.raises(MemoryError, match="cannot allocate 4.0 MiB"):
            (x + 1).numpy()
    finally:
        pel.set_memory_limit(None, "cpu")
    assert (x + 1).numpy()[-1] == 2
    pel.trim_memory("cpu")
    assert pel.memory("cpu").cached == 0


def test_compilation_is_forbidden_on_one_thread_only():
    triple = pel.jit(lambda x: x * 3)
    triple.compile(ones(5))
    results = []
    with pel.forbid_compilation():
        assert triple(ones(5)).tolist() == [3] * 5
        with pytest.raises(pel.Error, match=r"is float32\[6\] and was float32\[5\]"):
            triple(ones(6)).numpy()
        other = threading.Thread(target=lambda: results.append(triple(ones(7)).tolist()))
        other.start()
        other.join()
    assert results == [[3] * 7]


def test_decisions_name_a_kernel_that_ran():
    pel.record_decisions(capacity=1000)
    with pel.profile() as profile:
        pel.eval(layer(ones(37, 41), ones(41, 43)))
    made = pel.decisions()
    assert len(made) == pel.decisions_published()
    pel.stop_recording_decisions()

    ran = [launch.kernel for launch in profile]
    assert ran == [launch.kernel for launch in pel.last_profile().launches]
    assert [d.chose for d in made if d.site == "matrix" and d.kernel in ran] == ["fma"]
    assert set(ran) <= {stats.kernel for stats in pel.pipeline_stats()}
    assert all(launch.kernel in launch.source for launch in profile)
    events = json.loads(profile.chrome_trace())["traceEvents"]
    assert [(event["name"], event["ph"]) for event in events] == [(name, "X") for name in ran]


def test_explaining_a_jitted_function_changes_nothing():
    state = ones(4)

    @pel.jit
    def step(x):
        state[1:3] = state[1:3] + x
        return pel.sum(state)

    explanation = pel.explain(step, ones(2), measure_peaks=False)
    assert state.tolist() == [1, 1, 1, 1]
    assert list(explanation.kernels[0].stages) == ["kernel", "tile", "program", "source"]
    assert [k["name"] for k in json.loads(explanation.json())["kernels"]] == [k.name for k in explanation.kernels]
    assert step(ones(2)).item() == 6


def test_a_second_process_compiles_nothing_and_explains_the_same(tmp_path):
    code = """
x = pel.asarray([[1.0] * 8] * 8, device="cpu")
explanation = pel.explain(lambda: pel.nn.gelu(x @ x), measure_peaks=False)
print(pel.counters()["kernels_compiled"], *explanation.decisions, sep="\\n")
"""
    cold, warm = (run_python(code, PELLUCID_CACHE_DIR=str(tmp_path)).stdout.splitlines() for _ in range(2))
    assert int(cold[0]) > 0
    assert int(warm[0]) == 0
    assert warm[1:] == cold[1:] != []


def test_switches_are_listed_as_they_are_read():
    code = "print([(s.value, s.set) for s in pel.configuration() if s.name == 'PELLUCID_THREADS'])\n"
    listed = run_python(code + "pel.thread_count()\n" + code, PELLUCID_THREADS="")
    assert listed.stdout.splitlines() == ["[]", "[('', True)]"]
    assert "PELLUCID_THREADS=many" in run_python("pel.thread_count()", PELLUCID_THREADS="many").stderr


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_in_a_browser(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("Chromium is not installed")

    def hostile(x, w):
        return layer(layer(x, w), w)

    hostile.__name__ = "</title><img src=x onerror=\"document.title='run'\">"
    explanation = pel.explain(hostile, ones(64, 64), ones(64, 64))
    explanation.save_html(tmp_path / "page.html")
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    dump = subprocess.run(
        [browser, *options, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, check=True, timeout=120
    )

    page = Page(dump.stdout)
    assert page.text.count(hostile.__name__) == 2
    assert all(kernel.source in page.text for kernel in explanation.kernels)
    assert not {tag for tag, _ in page.elements} & {"img", "script", "link", "iframe"}
    ids = {attributes["id"] for _, attributes in page.elements if "id" in attributes}
    assert {"roofline", "memory", "graph"} <= ids
    assert {attributes["href"][1:] for _, attributes in page.elements if "href" in attributes} <= ids
    assert all(kernel.bandwidth_share > 0 for kernel in explanation.kernels)
