"""Writes a trained policy as one file that runs without this project."""


def main(argv: list[str]) -> int:
    from onefile_rl.export import command  # It loads torch.

    return command.main(argv)
