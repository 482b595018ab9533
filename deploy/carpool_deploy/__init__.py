"""Everything that runs on the user's side: local hosts, bundles, SageMaker and its client."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from carpool_deploy.client.client import Client
    from carpool_deploy.local_server import LocalServer
    from carpool_deploy.sagemaker.delete import delete
    from carpool_deploy.sagemaker.deploy import deploy
    from carpool_deploy.sagemaker.logs import logs
    from carpool_deploy.sagemaker.status import status

__all__ = ["Client", "LocalServer", "delete", "deploy", "logs", "status"]

_HOMES = {
    "Client": "client.client",
    "LocalServer": "local_server",
    "delete": "sagemaker.delete",
    "deploy": "sagemaker.deploy",
    "logs": "sagemaker.logs",
    "status": "sagemaker.status",
}


def __getattr__(name: str) -> Any:
    """Imported on demand, because `carpool --help` must not wait for boto3."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
