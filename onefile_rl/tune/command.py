"""Search for a script's best settings on one task, and confirm them on fresh seeds.

    onefile-rl tune --script ppo_lunarlander --env CartPole-v1 --trials 20 --workers 2 --log-dir tuning -- --preset fast

Flags after `--` go to every run, and are not searched. The same command again goes on, and joins a study that is
running. The winner is written to best.json, for --config. See docs/tuning.md.
Exit codes: 0 best.json is written, 1 nothing finished, 2 bad input, 75 paused.
"""

import argparse
import os
import sys
from dataclasses import asdict
from pathlib import Path

from onefile_rl.flags import flag_name, flag_values
from onefile_rl.scripts import find_script
from onefile_rl.sweep import checks, slurm
from onefile_rl.sweep.jobs import PAUSED, Job, freeze
from onefile_rl.sweep.workers import Workers, usable_cores, visible_gpus
from onefile_rl.tune import space, stages
from onefile_rl.tune.plan import METRICS, Plan
from onefile_rl.tune.study import Study
from onefile_rl.user_input import BadInput, exit_code

LIMITS = {"trials": 10_000, "workers": slurm.MAX_ARRAY, "finalists": 100, "final_seeds": 100}
REFUSED = {
    "log-dir": "give it before `--`",
    "dry-run": "give it before `--`",
    "resume": "trials must start alike; --init-from starts them from a model",
    "evaluate": "trials train",
    "max-minutes": "it would only pause a trial; --total-timesteps sets its length",
}


def parse_arguments(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "onefile-rl tune", description=__doc__, formatter_class=formatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--script", required=True, help="a path, or a shipped script's name")
    add("--env", help="an environment id (default: the script's own)")
    add("--trials", type=int, default=20, help="in the whole study; raise it to search on (default: 20)")
    add("--workers", type=int, default=1, help="runs at once, or with --slurm the tasks (default: 1)")
    add("--log-dir", type=Path, default=Path("tuning"), help="the study's own folder (default: tuning)")
    add("--space", type=Path, help="a TOML file that changes the search space")
    add("--metric", choices=METRICS, default="return", help="what to maximise (default: return)")
    add("--finalists", type=int, default=3, help="best trials to rerun on fresh seeds (default: 3)")
    add("--final-seeds", type=int, default=3, help="fresh seeds for each, and for the untuned settings (default: 3)")
    add("--no-prune", action="store_true", help="run every trial to its end")
    add("--gpus", nargs="*", help="GPU ids that the workers must use (default: any that are visible)")
    add("--dry-run", action="store_true", help="print the search space, and run nothing")
    slurm.add_arguments(parser)
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_args(argv[:split])
    if os.name != "posix":
        parser.error("tuning needs Linux or macOS; on Windows, use WSL")
    for name, most in LIMITS.items():
        if not 1 <= getattr(options, name) <= most:
            parser.error(f"--{flag_name(name)} must be from 1 to {most:,}")
    options.log_dir = options.log_dir.expanduser()
    return options, argv[split + 1 :]


def untuned_job(options: argparse.Namespace, flags: list[str]) -> Job:
    given = flag_values(flags)
    for name in REFUSED.keys() & given.keys():
        raise BadInput(f"--{name} cannot go to the trials: {REFUSED[name]}")
    if options.env and "env-id" in given:
        raise BadInput("both --env and --env-id are given: keep one")
    job = Job(str(find_script(options.script)), flags, options.env, None, str(options.log_dir))
    if "device" not in given and (options.gpus_per_run or (options.gpus and not options.slurm)):
        job.local = ["--device", "cuda"]
    return job


def make_plan(options: argparse.Namespace, job: Job, source: bytes) -> Plan:
    answer, advice = checks.ask(job)
    if advice:
        print(advice, file=sys.stderr)
    if "settings" not in answer:
        raise BadInput(f"{job.script} did not give its settings under --dry-run, as a script of this release does")
    if not options.slurm:
        checks.require_memory([checks.state_bytes(answer)] * options.workers)
    base = {flag_name(name): value for name, value in answer["settings"].items()}
    fixed = {name.removeprefix("no-") for name in job.given}
    share = options.cpus_per_run if options.slurm else max(1, usable_cores() // options.workers)
    return Plan(
        untuned=job.named(source),
        base=base,
        space=space.build(source, options.space, base, fixed),
        metric=options.metric,
        trials=options.trials,
        finalists=options.finalists,
        final_seeds=options.final_seeds,
        prune=not options.no_prune,
        threads=min(share, answer["threads"]),
    )


def tune(options: argparse.Namespace, flags: list[str]) -> int:
    slurm.check_options(options, submitting=not options.dry_run)
    job = untuned_job(options, flags)
    source = Path(job.script).read_bytes()
    plan = make_plan(options, job, source)
    lines = [f"    --{name}: {space.in_words(entry)}" for name, entry in plan.space.items()]
    finals = (plan.finalists + 1) * plan.final_seeds
    heading = (
        f"{plan.trials} trials and then {finals} final runs, of {plan.base['total-timesteps']:,} steps each, over:"
    )
    print("\n".join([heading, *lines]), file=sys.stdout if options.dry_run else sys.stderr)
    if options.dry_run:
        return 0
    study = Study(plan)
    plan.untuned.snapshot = freeze(job.script, source, plan.folder / "search")
    if not options.slurm:
        with Workers(options.workers, visible_gpus() if options.gpus is None else options.gpus) as workers:
            return stages.work(study, workers)
    if slurm.submit_array(stages.__name__, asdict(plan), options.workers, options, plan.folder):
        return 1
    print(f"The tasks log to {plan.folder / 'slurm-*'}, and the result goes to {plan.folder / 'summary.md'}.")
    return 0


def main(argv: list[str]) -> int:
    try:
        return exit_code(lambda: tune(*parse_arguments(argv)))
    except KeyboardInterrupt:
        return PAUSED
