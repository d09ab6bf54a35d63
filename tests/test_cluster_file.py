from pathlib import Path

import botocore.session
from botocore.validate import validate_parameters
from ray.autoscaler._private.aws.config import _configure_from_network_interfaces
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


def test_the_workers_have_efa_on_every_card_in_a_request_that_ec2_and_ray_accept():
    config = YAML(typ="safe").load(TEXT)
    _configure_from_network_interfaces(config)
    request = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    worker, head = (config["available_node_types"][name]["node_config"] for name in ("h100", "head"))
    validate_parameters(worker | {"MinCount": 1, "MaxCount": 1}, request)
    cards = worker["NetworkInterfaces"]
    assert [card["NetworkCardIndex"] for card in cards] == list(range(32))
    assert [(card["DeviceIndex"], card["InterfaceType"]) for card in cards] == [(0, "efa")] + [(1, "efa-only")] * 31
    assert all(card["Groups"] == head["SecurityGroupIds"] for card in cards)
