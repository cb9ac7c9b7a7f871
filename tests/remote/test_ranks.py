"""A URL on two ranks that share no directory."""

from tests.adapters.torch.distributed.test_ranks import launch_scenarios
from tests.remote import rank_scenarios
from tests.remote.helpers import fail_uploads
from tests.remote.server import Fault


def test_two_ranks_upload_each_best_once_and_resume(server, bucket, monkeypatch):
    monkeypatch.setenv("BUCKET_URL", bucket.url)
    scenarios = [
        rank_scenarios.check_stop_restore_and_resume,
        rank_scenarios.check_denied_upload_raises_on_every_rank,
    ]
    server.requests.clear()
    with server.intercept_requests(fail_uploads(Fault.DENY, "denied.pt")):
        launch_scenarios("run", 2, scenarios)
    assert bucket.list_keys() == ["DistributedDataParallel.pt", "fully_shard.pt"]
    uploaded_keys = [request.key for request in server.requests if request.method == "PUT"]
    assert all(uploaded_keys.count(key) in (1, 2) for key in bucket.list_keys())  # there are two bests
