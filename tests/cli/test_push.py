import evaluate
import pytest
from support.hub_server import running_hub
from support.rankers import finished_run, read_csv

from hf_cbamr.cli.main import main


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path) as hub:
        yield hub


def test_push_then_predict_by_hub_id(hub, tmp_path, tmp_path_factory, capsys):
    run = finished_run(tmp_path_factory)[0]
    main(["push", str(run), "owner/model", "--private"])
    printed = capsys.readouterr().out
    assert hub.repos["model", "owner/model"].private and "Certified" in printed and f"{hub.url}/owner/model" in printed
    for ranker, name in [("owner/model", "remote.csv"), (str(run), "local.csv")]:
        main(["predict", ranker, str(run.parent / "photos" / "mild"), "--output", str(tmp_path / name)])
    assert read_csv(tmp_path / "remote.csv") == read_csv(tmp_path / "local.csv")


@pytest.mark.parametrize("name", ["tpr_at_fpr", "recall"])
def test_the_metric_loads_from_its_space(hub, name, monkeypatch):
    main(["push", "--metric", f"owner/{name}", "--public"])
    monkeypatch.setattr(evaluate.config, "HUB_EVALUATE_URL", hub.url + "/spaces/{path}/resolve/{revision}/{name}")
    monkeypatch.setattr(evaluate.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", False)
    metric = evaluate.load(f"owner/{name}")
    assert metric.compute(predictions=[0.1, 0.6, 0.4, 0.05], references=[0, 0, 1, 1], fpr=0.5)["tpr_at_fpr"] == 0.5


def test_failures_end_in_a_message(hub, tmp_path, tmp_path_factory, capsys):
    hub.fail_commits = True
    for argv, words in [
        ([str(finished_run(tmp_path_factory)[0]), "owner/model"], "Nothing is lost"),
        ([str(tmp_path), "owner/model"], "not a finished export"),
        ([str(tmp_path)], "either a folder and a repository"),
        ([str(tmp_path), "--metric", "owner/metric"], "either a folder and a repository"),
    ]:
        with pytest.raises(SystemExit):
            main(["push", *argv])
        assert words in capsys.readouterr().err
