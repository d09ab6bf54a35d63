from pathlib import Path

from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML

from arena_ray.config.loading import load_config

TEXT = (Path(__file__).parents[1] / "ray_cluster.yaml").read_text()


def test_it_fits_rays_schema_and_the_paper_profile_and_opens_no_port(monkeypatch, tmp_path):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    config = YAML(typ="safe").load(TEXT)
    validate_config(prepare_config(config))
    worker, wanted = config["available_node_types"]["h100"], load_config("oft_grid", "paper").sweep.resources
    assert worker["min_workers"] == 0 and worker["resources"]["GPU"] >= wanted.workers
    assert worker["resources"]["CPU"] >= wanted.workers * wanted.cpus
    assert "ARENA_PROFILE=paper" in TEXT and "0.0.0.0" not in TEXT and "security_group" not in config["provider"]
