import itertools
import pickle
import subprocess
import time

import pytest

from tests.support import ROOT, torchrun


@pytest.fixture(scope="package")
def launch(tmp_path_factory, host_library):
    folder, numbers = tmp_path_factory.mktemp("ranks"), itertools.count()
    command, env = torchrun(4, "-m", "tests.hook.job", folder)
    with subprocess.Popen(command, env=env, cwd=ROOT) as process:

        def launch(scenario, **settings):
            number, draft = next(numbers), folder / "draft"
            settings["host_library"] = host_library
            draft.write_bytes(pickle.dumps((scenario.__module__, scenario.__name__, settings)))
            draft.rename(folder / f"{number}.scenario")
            paths, deadline = [folder / f"{number}.{rank}.result" for rank in range(4)], time.monotonic() + 240
            while not all(path.exists() for path in paths):
                if time.monotonic() > deadline:
                    process.terminate()
                assert process.poll() is None, "the job hung, or torchrun failed"
                time.sleep(0.02)
            return [pickle.loads(path.read_bytes()) for path in paths]

        try:
            yield launch
        finally:
            process.terminate()


@pytest.fixture
def play(launch, url, workload):
    """Runs a scenario on four ranks, and checks that all made the same choice for every collective.

    Returns each rank's result, which is None for one that died.
    """

    def play(scenario, may_raise=False, **settings):
        results = launch(scenario, **{"name": workload.name, "url": url} | settings)
        choices = {}
        for result in filter(None, results):
            assert may_raise or not result.error, result.error
            assert not any("fault" in line.split() for line in result.log), result.log
            for (id_, _), ran in result.ran.items():
                assert choices.setdefault(id_, ran) == ran
        return results

    return play
