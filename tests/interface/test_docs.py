"""The docs' Python, commands and links."""

import glob
import os
import re
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path

import ale_py
import gymnasium as gym
import pytest
import support
from inline_jobs import InlinePool
from support import QUIET, TESTS, TINY_AGENTS, slow

import greenroom as gr
from greenroom.agents.registry import BUILT_IN
from greenroom.api import evaluation, going_online, jobs, recording, scheduler, training
from greenroom.api.settings import new_request, resumed_request, setting_classes
from greenroom.cli.main import main
from greenroom.distributed.jobs import Needs
from greenroom.runs import config_file
from greenroom.runs.folder import RunFolder

ROOT = TESTS.parent
SLOW_PAGES = ("cluster", "fine-tune", "policy", "export", "own-code", "agent57", "dmpo", "quick-start", "sweep")
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
LIGHT = ("CartPole", "Pendulum", "greenroom/", "open_spiel/")
FILES = ("init_from", "init_parts", "demonstrations", "pool")  # settings that name what the reader has
STEPS = 100


def blocks_of(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


def commands_of(page):
    lines = [shlex.split(line, comments=True) for line in blocks_of(page, "sh").replace("\\\n", " ").splitlines()]
    return [words for words in lines if re.match(r"greenroom |python examples/", " ".join(words))]


@pytest.fixture(autouse=True)
def _in_a_checkout(_own_folder):
    Path("examples").symlink_to(ROOT / "examples")


@pytest.mark.parametrize(
    "page",
    [slow(page) if page.stem in SLOW_PAGES else page for page in PAGES if blocks_of(page, "python")],
    ids=lambda page: page.name,
)
def test_a_pages_python_runs_and_leaves_a_policy(page, tmp_path):
    exec(compile(blocks_of(page, "python"), page.name, "exec"), {"__name__": "__main__"})
    assert list(tmp_path.rglob("best.safetensors"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_and_its_commands_write_to_different_folders(page):
    """A reader types both in one place."""
    written_by_commands = re.findall(r"--(?:dir|out) (\S+)", blocks_of(page, "sh"))
    python = blocks_of(page, "python")
    assert [path for path in written_by_commands if f'"{path}"' in python and not Path(path).suffix] == []


class Checked(BaseException):
    """Ends a command that is too heavy to run, once its settings have passed."""


class Reader:
    """Types a page's commands in order. Their settings are checked as written, then cut down to a moment's work.

    A run on a heavy environment, or one that waits for collectors, is only checked. Where a later command needs its
    folder, or a page begins with a run of the reader's, a small run stands in.
    """

    def __init__(self, monkeypatch):
        self.patch, self.unmade, self.named_a_run = monkeypatch.setattr, {}, False
        self.real_train, self.real_resume = training.train, training.resume
        self.patch(training, "train", self.train)
        self.patch(training, "resume", self.resume)
        self.patch(evaluation, "evaluate", partial(self.play, evaluation.evaluate))
        self.patch(recording, "record", partial(self.play, recording.record))
        self.patch(scheduler, "LocalPool", InlinePool)
        self.patch(jobs, "dry_runs", self.dry_runs)
        self.patch(os, "execv", lambda _, words: sys.exit(main(words[3:])))  # python -m greenroom ...

    def type(self, words):
        program, *arguments = words
        try:
            if program == "python":
                self.patch(sys, "argv", arguments)
                runpy.run_path(arguments[0], run_name="__main__")
                return 0
            if arguments[0] == "launch":
                return main([*arguments[:2], "--dry-run", *arguments[2:]])
            if arguments[0] not in ("train", "sweep"):
                self.stand_in(arguments)
            return main([each for word in arguments for each in ("*" in word and sorted(glob.glob(word))) or [word]])
        except Checked:
            return 0
        except SystemExit as exit:
            return exit.code

    def stand_in(self, arguments):
        named = [word.replace("*", "0") for word in arguments if word.startswith("runs/") and not glob.glob(word)]
        folders = [dir for dir in self.unmade if any(Path(dir).is_relative_to(word) for word in named)]
        env = arguments[arguments.index("--env") + 1] if "--env" in arguments else "CartPole-v1"
        for dir in folders or ([] if self.named_a_run else named):
            agent = self.unmade.pop(dir, "dqn")
            small = {
                "steps": 60,
                "num_envs": 2,
                "checkpoint_every": 15,
                "numbered_snapshots": True,
                "eval_max_steps": 5,
            }
            task = "Pendulum-v1" if agent in support.CONTINUOUS_ONLY else env
            self.real_train(agent, task, dir=dir, **support._tiny(agent, task, small))

    def train(self, agent, env=None, *, dir=None, resume=False, address=None, **given):
        self.named_a_run |= dir is not None
        if "dataset" in given:
            return self.train_offline(agent, env, dir, given)
        env = "Pendulum-v1" if env is None and given.get("mode") == "collect" else env  # it takes its learner's
        plan = new_request(agent, {k: v for k, v in given.items() if k not in FILES} | {"env": env})
        names = env if isinstance(env, list) else [env]
        gym.register_envs(ale_py)
        assert all(name in gym.registry for name in names if re.fullmatch(r"[\w/]+-v\d", name))
        if given.get("mode", "both") != "both" or not all(name.startswith(LIGHT) for name in names):
            self.unmade[str(dir)] = plan.agent_name
            if "pool" in given:
                Path(given["pool"]).parent.mkdir(parents=True, exist_ok=True)
                Path(given["pool"]).touch()
            raise Checked
        small = {"eval_episodes": 1, "eval_max_steps": 10, "min_replay_size": 20, "batch_size": 8}
        if plan.agent_name in TINY_AGENTS:
            small = support._tiny(plan.agent_name, env, {"eval_max_steps": 10})
        if plan.population:
            small = {k: v for k, v in small.items() if k not in ("eval_every", "hidden_sizes")}
            small |= {"size": 2, "iteration_steps": 50, "round_episodes": 1}
        cut = QUIET | {"steps": STEPS, "actors": 0, "learners": 1, "replay_shards": 0, "stop_at": None}
        cut |= {"pretrain_updates": 2} if plan.agent_name == "dqn" and "demonstrations" in given else {}
        result = self.real_train(agent, env, dir=dir, resume=resume, **small | given | cut)
        assert result.updates > 0
        return result

    def train_offline(self, agent, env, dir, given):
        """Only a data set that an earlier command has recorded is learned from."""
        new_request(agent, given | {"env": env})
        if not Path(given["dataset"]).exists():
            raise Checked
        cut = QUIET | {"updates": 4, "hidden_sizes": (16,), "batch_size": 8, "eval_episodes": 1, "eval_max_steps": 10}
        return self.real_train(agent, env, dir=dir, **given | cut)

    def dry_runs(self, train_jobs):
        return [jobs.Checked(Needs(), job.request().run.best_metric, "max", True) for job in train_jobs]

    def resume(self, dir, *, checkpoint=None, address=None, **given):
        if not going_online.is_asked(RunFolder(dir), given):
            resumed_request(config_file.read(Path(dir, "config.toml")), given)
        checkpoint = checkpoint and support.checkpoints(dir).numbers()[0]
        if "updates" in given:
            return self.real_resume(dir, **given | {"updates": support.summary(dir)["updates"] + 4})
        steps = support.summary(dir)["env_steps"] + 20
        return self.real_resume(dir, checkpoint=checkpoint, **given | {"steps": steps, "actors": 0})

    def play(self, function, dir, **given):
        assert int(given.get("episodes", 1)) > 0
        return function(dir, **given | {"episodes": 2, "max_steps": 10})


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_a_pages_commands_work_in_order(page, monkeypatch, capsys):
    reader = Reader(monkeypatch)
    for words in commands_of(page):
        assert reader.type(words) == 0, f"{shlex.join(words)}\n{capsys.readouterr().err}"


@pytest.mark.parametrize(
    "command",
    [
        "greenroom train dqn --env ALE/Pong-v5 --preset fastest",
        "greenroom train dqn --env ALE/Pong-v5 --discount 2",
        "greenroom train dmpo --env CartPole-v1",
        "greenroom eval runs/b",
        "greenroom resume runs/a --burn-in 4",
        "greenroom launch slurm --nodes 0 -- train dqn --env CartPole-v1",
        "python examples/agent57_atari.py --levels ALE/Pong-v5",
    ],
)
def test_a_wrong_command_would_be_noticed(command, monkeypatch):
    reader = Reader(monkeypatch)
    assert reader.type(shlex.split("greenroom train dqn --env ALE/Pong-v5 --dir runs/a")) == 0
    assert reader.type(shlex.split(command)) == 2


@pytest.mark.parametrize("page", ["acme.md", "stable-baselines3.md"])
def test_what_another_librarys_names_lead_to_exists(page):
    known = {*gr.parts.__all__, "env", "loggers", "evaluators", "observers", "demonstrations", "dataset"}
    for agent in BUILT_IN.values():
        known.update(agent.code_settings, *(part.names() for part in setting_classes(agent)))
    methods = {"label", "run", "state_dict", "load_state_dict", "restore", "stop", "greenroom"}
    rows = re.findall(r"^\|[^|]*\|(.*)", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.MULTILINE)
    names = {name for row in rows for span in re.findall(r"`(.+?)`", row) for name in re.findall(r"^[\w.]+", span)}
    for name in names - known - methods:
        eval(name, {"gr": gr})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!https:)([^)#]*)(#([^)]*))?\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_index_lists_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs" / "index.md").read_text(encoding="utf-8")))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")} - {"index.md"}
