"""cluster.yaml and the KubeRay example, read as Ray reads them. Nothing is launched."""

import re
import shlex
import shutil
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start

from raysuite.cluster.node_pool import AUTOSCALING_VARIABLE, Node, compute_addable_nodes
from raysuite.config.loader import load_settings

ROOT = Path(__file__).parents[2]
CLUSTER_CONFIG_PATH = ROOT / "cluster.yaml"
RAY_JOB_PATH = ROOT / "configs/kuberay/kuberay-job.yaml"
DOCKERFILE = ROOT / "configs/kuberay/Dockerfile"
START_OPTIONS = {name for parameter in start.params for name in parameter.opts}
HEAD_GIBIBYTES = {"r6i.4xlarge": 128}
SECRET_PATTERN = re.compile(
    r"A[KS]IA[A-Z0-9]{16}|PRIVATE KEY|[0-9a-f]{32}|hf_\w{20}|RAY_AUTH_TOKEN\b"
    r"|(?i:access_?key|password|aws_credentials)"
)


@pytest.fixture
def cluster_config():
    return prepare_config(yaml.safe_load(CLUSTER_CONFIG_PATH.read_text()))


@pytest.fixture
def job_spec():
    return yaml.safe_load(RAY_JOB_PATH.read_text())["spec"]


@pytest.fixture
def group_specs(job_spec):
    return [
        job_spec["rayClusterSpec"]["headGroupSpec"],
        *job_spec["rayClusterSpec"]["workerGroupSpecs"],
    ]


@pytest.fixture(params=["aws", "kuberay"])
def autoscaling_config(request, cluster_config, job_spec):
    """Return the autoscaler configuration that Ray derives from each deployment file."""
    if request.param == "aws":
        return cluster_config
    resource = {"metadata": {"name": "a", "namespace": "b"}, "spec": job_spec["rayClusterSpec"]}
    return _derive_autoscaling_config_from_ray_cr(resource)


def get_container(group):
    (container_spec,) = group["template"]["spec"]["containers"]
    return container_spec


def find_command_args(commands, prefix):
    (command,) = (candidate for candidate in commands if candidate.startswith(prefix))
    return shlex.split(command)


def test_cluster_config_passes_ray_validation(cluster_config):
    validate_config(cluster_config)


def test_ray_validation_rejects_unknown_head_node_type(cluster_config):
    with pytest.raises(ValueError, match="head_node_type"):
        validate_config(prepare_config(cluster_config | {"head_node_type": "missing"}))


def test_head_has_no_resources_and_workers_scale_from_0_to_64_gpus(autoscaling_config):
    node_types = dict(autoscaling_config["available_node_types"])
    head_resources = node_types.pop(autoscaling_config["head_node_type"])["resources"]
    assert (head_resources["CPU"], head_resources.get("GPU", 0)) == (0, 0)
    assert set(node_types) == {"gpu", "cpu"}
    for node_type in node_types.values():
        assert node_type["min_workers"] == 0 < node_type["max_workers"]
        assert node_type["resources"]["CPU"] > 0
    gpu_count = node_types["gpu"]["resources"]["GPU"]
    assert gpu_count > 1 and gpu_count * node_types["gpu"]["max_workers"] == 64
    assert not node_types["cpu"]["resources"].get("GPU")
    assert autoscaling_config["max_workers"] == sum(
        node_type["max_workers"] for node_type in node_types.values()
    )


def test_head_nodes_have_enough_memory_and_disk_for_driver(cluster_config, group_specs):
    machine = cluster_config["available_node_types"]["head"]["node_config"]
    assert HEAD_GIBIBYTES[machine["InstanceType"]] >= 64
    assert machine["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] >= 500
    requests = get_container(group_specs[0])["resources"]["requests"]
    assert int(requests["memory"].removesuffix("Gi")) >= 64
    assert int(requests["ephemeral-storage"].removesuffix("Gi")) >= 500


def test_compute_addable_nodes_matches_shipped_configs(autoscaling_config, group_specs):
    autoscaling_yaml = {
        variable["name"]: variable["value"] for variable in get_container(group_specs[0])["env"]
    }[AUTOSCALING_VARIABLE]
    is_aws = autoscaling_config["provider"]["type"] == "aws"
    node_types = autoscaling_config["available_node_types"]
    gpu_node, cpu_node = (
        Node.from_resources(node_types[name]["resources"]) for name in ("gpu", "cpu")
    )
    actual = compute_addable_nodes(
        autoscaling_config if is_aws else yaml.safe_load(autoscaling_yaml),
        alive_nodes=[Node(0, 0), gpu_node],
    )
    assert Counter(actual) == {gpu_node: 15, cpu_node: 16}


def test_aws_and_kuberay_configs_require_token_auth(cluster_config, job_spec):
    assert (
        cluster_config["auth_mode"] == job_spec["rayClusterSpec"]["authOptions"]["mode"] == "token"
    )


def test_aws_config_exposes_only_ssh(cluster_config):
    assert "security_group" not in cluster_config["provider"]
    for node_type in cluster_config["available_node_types"].values():
        assert not {"SecurityGroupIds", "NetworkInterfaces"} & set(node_type["node_config"])
    assert "--dashboard-host=127.0.0.1" in find_command_args(
        cluster_config["head_start_ray_commands"], "ray start"
    )


def test_kuberay_config_exposes_no_ports(group_specs):
    assert (group_specs[0]["serviceType"], group_specs[0]["enableIngress"]) == ("ClusterIP", False)
    assert not re.search("LoadBalancer|NodePort|hostPort|hostNetwork", RAY_JOB_PATH.read_text())


def test_node_types_have_iam_profile_or_service_account(cluster_config, group_specs):
    for node_type in cluster_config["available_node_types"].values():
        assert node_type["node_config"]["IamInstanceProfile"]["Name"]
    assert all(group["template"]["spec"]["serviceAccountName"] for group in group_specs)


@pytest.mark.parametrize(
    "path", [CLUSTER_CONFIG_PATH, RAY_JOB_PATH, DOCKERFILE], ids=lambda path: path.name
)
def test_configs_contain_no_secrets_and_disable_usage_stats(path):
    assert not SECRET_PATTERN.search(text := path.read_text())
    assert re.search('RAY_USAGE_STATS_ENABLED=0|disable-usage-stats: "true"', text)


def test_setup_commands_install_checkout_and_textflint_on_all_nodes(cluster_config):
    assert list(cluster_config["file_mounts"].values()) == ["."]
    assert {".venv", "runs", ".git"} <= set(cluster_config["rsync_exclude"])
    assert not any(
        "worker_setup_commands" in node_type
        for node_type in cluster_config["available_node_types"].values()
    )
    setup_scripts = [
        "\n".join(cluster_config[f"{role}_setup_commands"]) for role in ("head", "worker")
    ]
    expected_pattern = (
        r"wordnet-base.*--constraint requirements\.lock '\.\[parse\]'"
        r".*en_core_web_sm-[\d.]+ --direct.*raysuite setup"
    )
    for setup_script in [*setup_scripts, DOCKERFILE.read_text()]:
        assert re.search(expected_pattern, setup_script, re.DOTALL)


def test_images_have_cuda_and_locked_ray_version(cluster_config, job_spec, group_specs):
    (locked_version,) = re.findall(r"(?m)^ray==(.+)$", (ROOT / "requirements.lock").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (ray_requirement,) = (
        requirement
        for requirement in map(Requirement, project["dependencies"])
        if requirement.name == "ray"
    )
    assert locked_version in ray_requirement.specifier
    image = cluster_config["docker"]["image"]
    assert re.fullmatch(rf"rayproject/ray:{re.escape(locked_version)}-py3\d+-cu\d+", image)
    assert re.findall(r"(?m)^FROM (.+)$", DOCKERFILE.read_text()) == [image]
    assert job_spec["rayClusterSpec"]["rayVersion"] == locked_version
    (built_image,) = {get_container(group)["image"] for group in group_specs}
    assert built_image.endswith(locked_version) and f"-t {built_image} " in DOCKERFILE.read_text()


def test_ray_start_options_are_valid(cluster_config, group_specs):
    for role in ("head", "worker"):
        options = find_command_args(cluster_config[f"{role}_start_ray_commands"], "ray start")[2:]
        assert "--disable-usage-stats" in options
        assert {option.partition("=")[0] for option in options} <= START_OPTIONS
    for group in group_specs:
        assert {f"--{name}" for name in group["rayStartParams"]} <= START_OPTIONS
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())


def test_ray_job_has_valid_settings_and_shuts_down(job_spec):
    args = shlex.split(job_spec["entrypoint"])
    assert args[:4] == ["python", "-m", "raysuite", "train"]
    assert load_settings(dict(arg.split("=") for arg in args if "=" in arg)).cluster.workers > 1
    assert job_spec["shutdownAfterJobFinishes"] is True
    assert job_spec["rayClusterSpec"]["enableInTreeAutoscaling"] is True


def test_dockerfile_copies_configs_before_pip_install(tmp_path):
    before_install = DOCKERFILE.read_text().partition("pip install")[0]
    for arguments in re.findall(r"(?m)^COPY --chown=ray (.+)$", before_install):
        *sources, target = arguments.split()
        for source in (name for name in sources if (ROOT / name).is_dir()):
            shutil.copytree(ROOT / source, tmp_path / target.lstrip("/"), symlinks=True)
    package = tmp_path / "home/ray/checkout/raysuite"
    for config in ROOT.glob("configs/**/*.yaml"):
        assert (package / config.relative_to(ROOT)).is_file()


def test_pod_storage_requests_fit_documented_disk_sizes(group_specs):
    comments = " ".join(re.findall(r"(?m)^#\s*(.*)$", RAY_JOB_PATH.read_text()))
    for group, node in zip(group_specs, ("the head", "GPU nodes", "CPU nodes"), strict=True):
        request = get_container(group)["resources"]["requests"]["ephemeral-storage"]
        (disk_size,) = re.findall(rf"(\d+) GiB for {node}", comments)
        # The kubelet withholds a tenth of the disk, and the image takes space too.
        assert 100 <= int(request.removesuffix("Gi")) < 0.8 * int(disk_size)


def test_ray_job_deadline_exceeds_scale_up_timeout(job_spec):
    assert job_spec["activeDeadlineSeconds"] > 60 * load_settings().cluster.wait_minutes


@pytest.mark.parametrize(
    "path", [CLUSTER_CONFIG_PATH, RAY_JOB_PATH, ROOT / "docs/cluster.md"], ids=lambda p: p.name
)
def test_training_examples_give_each_gpu_enough_rows(path):
    commands = re.findall(r"(?s)(?:--|raysuite) train (.*?)--out", path.read_text())
    assert commands
    for command in commands:
        settings = load_settings(dict(re.findall(r"((?:cluster|train)\.\w+)=(\d+)", command)))
        assert settings.train.batch_size >= 16 * settings.cluster.workers
