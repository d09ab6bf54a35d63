from pathlib import Path

import boto3
from botocore.validate import validate_parameters
from ray.autoscaler._private.aws.config import bootstrap_aws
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


def test_rays_own_bootstrap_accepts_it_in_a_default_vpc(s3_server, monkeypatch, tmp_path):
    """The server that stands in for S3 stands in for EC2 too."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{s3_server}")
    ec2 = boto3.client("ec2", "us-east-1")
    subnet = next(x for x in ec2.describe_subnets()["Subnets"] if x["DefaultForAz"])
    group = ec2.create_security_group(GroupName="arena", Description="SSH", VpcId=subnet["VpcId"])["GroupId"]
    text = TEXT.replace("YOUR-SUBNET", subnet["SubnetId"]).replace("YOUR-SECURITY-GROUP", group)
    config = bootstrap_aws(prepare_config(YAML(typ="safe").load(text)))
    request = ec2.meta.service_model.operation_model("RunInstances").input_shape
    for node in (kind["node_config"] for kind in config["available_node_types"].values()):
        assert (node.pop("SubnetIds"), node["SecurityGroupIds"]) == ([subnet["SubnetId"]], [group])
        validate_parameters(node | {"MinCount": 1, "MaxCount": 1}, request)
