"""Writes a deployment's files as `splitserve deploy` does."""

from deploy.targets.write import on_target, target_files, write_files

IMAGE = "registry.example.com/splitserve:7"


def written(deployment, target, folder):
    write_files(folder, target_files(on_target(deployment, target), target, IMAGE))
    return folder
