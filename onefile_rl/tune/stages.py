"""One process's share of a tuning: the search, the finals, and the files at the end. Slurm tasks run this file."""

import json
import sys
from pathlib import Path

from onefile_rl.files import replacing, write
from onefile_rl.sweep import checks, slurm
from onefile_rl.sweep.jobs import PAUSED, Job
from onefile_rl.sweep.workers import Workers
from onefile_rl.tables import markdown
from onefile_rl.tune import finals, importance
from onefile_rl.tune.plan import Plan
from onefile_rl.tune.search import Search
from onefile_rl.tune.study import Study
from onefile_rl.user_input import exit_code


def work(study: Study, workers: Workers) -> int:
    Search(study, workers).run()
    if workers.signals:
        return paused()
    if not study.finished():
        print("error: no trial finished. Mend the cause above, and run the same command.", file=sys.stderr)
        return 1
    finalists = finals.choose(study)
    jobs = [job for finalist in finalists for job in finalist.jobs]
    print(f"Rerunning the best {len(finalists) - 1} and the untuned settings on fresh seeds.", file=sys.stderr)
    if not set(workers.run(jobs, patient=True).values()) <= {"finished", "failed"}:
        return paused()
    study.require_current({})
    for finalist in finalists:
        finals.read_scores(finalist, study.plan.metric)
    return conclude(study, finalists)


def paused() -> int:
    print("Paused. Run the same command to go on.")
    return PAUSED


def conclude(study: Study, finalists: list[finals.Finalist]) -> int:
    plan, table = study.plan, finals.table(finalists, study.plan.metric)
    if not table.rows:
        print("\n".join([*table.notes, "error: every finalist failed on some seed"]), file=sys.stderr)
        return 1
    best = finals.ranked(finalists)[0]
    verdict, visible = finals.verdict(best, finalists[0]), table.without_empty_columns()
    with study.lock, replacing(plan.folder) as drafts:
        finals.write_best(plan, best, drafts / "best.json")
        table.write(drafts / "finals")
        importance.trials_table(study).write_csv(drafts / "trials.csv")
        importance.draw(study, drafts / "importance")
        parts = ["# Tuning", markdown(verdict), visible.markdown(), "![what mattered](importance.png)\n"]
        write(drafts / "summary.md", "\n\n".join(parts))
    print(f"{visible.plain()}\n\n{verdict}")
    print(f"What mattered: {plan.folder / 'importance.png'}")
    print(f"To train with the best settings: {finals.training_command(plan, best)}")
    return 0


def run_task(plan: Plan) -> int:
    with Workers(1, gpus=[]) as workers:
        if not slurm.restarted():
            checks.ask(plan.untuned)  # It refuses a node with too little memory.
        code = work(Study(plan), workers)
        return slurm.after_pause(workers) if code == PAUSED else code


if __name__ == "__main__":
    stored = json.loads(Path(sys.argv[1]).read_bytes())
    sys.exit(exit_code(lambda: run_task(Plan(**stored | {"untuned": Job(**stored["untuned"])}))))
