"""`carpool delete`."""

from typing import Any

from carpool_deploy.aws.account import Account
from carpool_deploy.sagemaker.resources import CONFIG, MODEL, Resources, data_url
from carpool_deploy.sagemaker.scaling import Scaling
from carpool_deploy.sagemaker.storage import Storage
from carpool_deploy.terminal import say


def delete(
    name: str, *, region: str | None = None, session: Any = None, bucket: str | None = None
) -> None:
    """Removes what `deploy` created. Results, logs and the bucket itself stay."""
    remove_all(Account(region, session), name, bucket)


def remove_all(account: Account, name: str, bucket: str | None = None) -> None:
    resources = Resources(account, name)
    # An endpoint cannot be deleted while it is being created or updated.
    endpoint = resources.settled(resources.own_endpoint())
    configs, models = resources.names(CONFIG), resources.names(MODEL)
    described = filter(None, (resources.describe(MODEL, model) for model in models))
    buckets = {data_url(model).split("/")[2] for model in described}
    if endpoint:
        Scaling(account, name).remove()
        resources.delete_endpoint()
    for kind, names in ((CONFIG, configs), (MODEL, models)):
        for resource_name in names:
            resources.delete(kind, resource_name)
    objects = 0
    for bucket_name in sorted(buckets | {bucket or account.default_bucket}):
        storage = Storage(account, name, bucket_name)
        if removed := storage.remove():
            say(f"Deleted {removed} objects in {storage.url}")
            objects += removed
    if not (endpoint or configs or models or objects):
        say(f"There is nothing of {name} in {account.region}.")
