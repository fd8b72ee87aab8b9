import re
from dataclasses import replace

from nccl_tuner import Client, Collective
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.simulation.disturbances import Drift, Noise
from nccl_tuner_offline.simulation.job import Job, run
from nccl_tuner_offline.simulation.tuners import RemoteTuner
from nccl_tuner_service.dashboard.overview import WORKLOADS_PER_PAGE
from nccl_tuner_service.server import Server
from tests.support import MIB, http, rendered

PCIE = CLUSTERS["pcie"].timings(Collective.ALLREDUCE)
HOSTILE = "<img src=x onerror=alert(1)>\"'&$x$"


def test_a_browser_is_told_how_to_start_and_then_shown_what_was_learned(tmp_path, workload):
    workload = replace(workload, name=HOSTILE, fingerprint={HOSTILE: HOSTILE})
    with Server(str(tmp_path / "db")).in_background() as url, Client(url) as client:
        assert f"nccl-tuner simulate --url {url}" in rendered(url, tmp_path)
        job = Job(PCIE, PCIE.sizes[::2], 300, [Noise(0.02), Drift("tree", range(100, 200))])
        run(job, RemoteTuner(client, workload), 0)
        overview = rendered(url, tmp_path)
        page = rendered(f"{url}/{re.search(r'workloads/[0-9a-f]+', overview)[0]}", tmp_path)
        assert "default-src 'none'" in http("GET", url).headers["Content-Security-Policy"]
    assert re.search(r"\+[\d.]+% \([-+][\d.]+% to \+[\d.]+%\)", overview)
    for part in ("Learning over time", "Bus bandwidth", "<td>tree/simple</td>", "<td>change</td>", "Recent decisions"):
        assert part in page
    for html in (overview, page):
        assert "&lt;img src=x onerror=alert(1)&gt;" in html
        assert not re.search(r"<img|<script|(src|href)=\"http", html)


def test_long_lists_come_in_pages_and_bare_workloads_have_one_too(url, client, workload):
    alike = [replace(workload, ranks=ranks) for ranks in range(2, WORKLOADS_PER_PAGE + 5)]
    for one in alike:
        client.decide(one, "allreduce", MIB)
    pages = [http("GET", f"{url}/?name={workload.name}&page={page}").data.decode() for page in (0, 1)]
    assert re.findall(r"workloads/(\w+)", "".join(pages)) == [one.id for one in reversed(alike)]
    assert ["Older" in page for page in pages] == [True, False]
    assert [http("GET", f"{url}/workloads/{id_}").status for id_ in (alike[0].id, "nobody")] == [200, 404]
