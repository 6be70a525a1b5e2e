"""The manual's worked changes and its own environment, applied and run as they stand there."""

import json
import re
import shlex
import subprocess

import pytest
from harness import ROOT, logged, same_weights

pytestmark = [pytest.mark.shipped, pytest.mark.scripts("ppo_lunarlander")]


def section(page, title):
    text = (ROOT / "docs" / page).read_text()
    return re.search(rf"(?ms)^#+ {title}\n(.*?)(?=^##|\Z)", text)[1]


def block(text, language):
    return re.search(rf"(?s)```{language}\n(.*?)```", text)[1]


def command(text):
    """The flags of the section's first command."""
    return shlex.split(re.search(r"(?m)^    python \S+ (.*)", text)[1])


def changed(script, patch):
    copy = script.edited(name="my_ppo.py")
    subprocess.run(["git", "apply", ROOT / "docs" / "patches" / f"{patch}.patch"], cwd=copy.path.parent, check=True)
    return copy


def test_scheduled_coefficient(script, capsys):
    run = changed(script, "schedule").train(total_timesteps=512, ent_coef=0.4, compile=True)
    assert logged(run.folder, "charts/ent_coef") == pytest.approx([0.4, 0.3, 0.2, 0.1])
    assert not re.search("ends compiling|uncompiled", capsys.readouterr().err)
    assert not same_weights(run.folder, script.train(total_timesteps=512, ent_coef=0.4).folder)


def test_reward_wrapper(script):
    run = changed(script, "reward-wrapper").train("Constant", {"reward": 7.0})
    assert run.value() == pytest.approx(10, abs=0.5)
    assert set(logged(run.folder, "charts/episodic_return")) == set(run.result["returns"]) == {35}


def test_ablation(script):
    run = changed(script, "kl-penalty").train(total_timesteps=384, kl_goal=1e-9)
    assert logged(run.folder, "charts/kl_weight") == [2, 4, 8]


def test_from_one_file_to_a_video(script, tmp_path):
    text = section("environments.md", "From one file to a video")
    (tmp_path / "corridor.py").write_text(block(text, "python"))
    run = script.run([*command(text), "--no-compile"], cwd=tmp_path)
    assert run.code == 0 and json.loads(run.out)["success_rate"] == 1, run.err
    assert len(list(tmp_path.glob("runs/*/videos/*.mp4"))) == 3


def test_every_link_leads_to_a_file_and_a_heading():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text())]
    assert len(links) > 50
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), f"{page.name}: {link}"
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (
                f"{page.name}: {link}"
            )
