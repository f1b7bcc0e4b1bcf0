from raysuite.api import sweep_pipeline
from raysuite.cluster import resources
from raysuite.cluster.node_pool import Node
from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.sweeps.inputs import InputResolver
from raysuite.sweeps.plan import build_sweep_plan


def test_trial_workers_account_for_the_batch_size_and_offload_of_every_point(
    frozen_config, monkeypatch
):
    for module in (resources, sweep_pipeline):
        monkeypatch.setattr(module, "list_alive_nodes", lambda: [Node(48, 4)])
    monkeypatch.setattr(resources, "list_addable_nodes", list)
    space = {"train.batch_size": [64, 16], "deepspeed.offload_optimizer": [False, True]}
    overrides = {"sweep": {"space": space}, "deepspeed.zero_stage": 2, "cluster.workers": 2}
    plan, messages = build_sweep_plan(frozen_config, overrides), []
    (input_resolver := InputResolver(plan)).validate_points(print)
    assert sweep_pipeline._plan_trial_workers(plan, input_resolver, messages.append) == (
        WorkerGroupSpec(2, 11, True),
        2,
    )
    assert "Raise train.batch_size to 32" in messages[0]
