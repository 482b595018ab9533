"""The `carpool` command. Each command imports what it needs when it runs, so --help is quick."""

from carpool_deploy.cli.app import main

__all__ = ["main"]
