"""`nccl-tuner demo`."""

from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import print_result


def demo(as_json: options.JsonFlag = False) -> None:
    """Start the service on a scratch database and tune a simulated job over HTTP."""
    from tempfile import TemporaryDirectory

    from nccl_tuner_service.cli.demo_job import tune
    from nccl_tuner_service.server import Server

    with TemporaryDirectory() as folder, Server(f"{folder}/demo.db").in_background() as url:
        result = tune(url)
    print_result(result.as_json(), result.describe(), as_json)
