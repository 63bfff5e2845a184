"""RLlib's side of `impala_speed.py`. It runs in RLlib's own virtual environment, on loopback."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path


def train(task, learners, vectorize, folder):
    import ray
    from ray.rllib.algorithms.impala import IMPALAConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    ray.init("local", num_cpus=task["actors"] + 2, include_dashboard=False, _temp_dir=folder)
    model = DefaultModelConfig(fcnet_hiddens=task["hidden_sizes"], fcnet_activation="relu", vf_share_layers=True)
    algorithm = (
        IMPALAConfig()
        .environment("CartPole-v1")
        .env_runners(
            num_env_runners=task["actors"],
            num_envs_per_env_runner=task["num_envs"],
            rollout_fragment_length=task["unroll_length"],
            gym_env_vectorize_mode=vectorize,
        )
        .learners(num_learners=learners)
        .training(
            train_batch_size_per_learner=task["unroll_length"] * task["batch_size"],
            lr=task["learning_rate"],
            vf_loss_coeff=task["baseline_cost"],
        )
        .rl_module(model_config=model)
        .reporting(min_time_s_per_iteration=2)
        .build_algo()
    )
    marks = []
    while not marks or marks[-1][1] - marks[0][1] < task["warm_up"] + task["seconds"]:
        learned = algorithm.train().get("learners", {}).get("__all_modules__", {})
        if trained := learned.get("num_env_steps_trained_lifetime"):
            marks.append((float(trained), time.time()))
    algorithm.stop()
    ray.shutdown()
    return marks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=json.loads)
    parser.add_argument("--learners", type=int, help="processes; with 0 the driver learns")
    parser.add_argument("--vectorize")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Without these, Ray asks cloud metadata addresses and a public DNS server where it is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {"HOME": folder, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        os.environ["RAY_USAGE_STATS_REPORT_URL"] = ""  # or it reports that statistics are off
        os.environ["OMP_NUM_THREADS"] = "1"  # its processes outnumber the cores already
        marks = train(arguments.task, arguments.learners, arguments.vectorize, folder)
    print(json.dumps(marks))


if __name__ == "__main__":
    main()
