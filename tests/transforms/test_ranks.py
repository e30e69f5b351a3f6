"""Programs that span processes. On a GPU the ranks share it, and use NCCL over loopback."""

import concurrent.futures
import socket
import subprocess

import pytest

from tests.support.helpers import python_command

# NCCL refuses two ranks on one GPU unless it takes them for different hosts.
OVER_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "platform"),
    [
        ("HOPPER_STAND_IN", 2, "cpu"),
        ("STAND_IN", 2, "cpu"),
        pytest.param("OWN", 4, "cuda", marks=pytest.mark.gpu),
        pytest.param("CUDNN", 4, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_sharded_attention_and_fsdp_agree_with_one_rank(name, ranks, platform, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    logs = [tmp_path / f"rank{rank}.log" for rank in range(ranks)]

    def start(rank):
        environment = {"JAX_PLATFORMS": platform, "NCCL_HOSTID": f"rank{rank}", **OVER_LOOPBACK}
        command = python_command(
            "-m", "tests.programs.ranks", port, ranks, rank, name, **environment
        )
        with logs[rank].open("w") as log:
            return subprocess.Popen(**command, stdout=log, stderr=log)

    workers = [start(rank) for rank in range(ranks)]
    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        ends = [pool.submit(worker.wait, 500) for worker in workers]
        try:
            # One that fails leaves the others waiting in a collective.
            has_passed = all(x.result() == 0 for x in concurrent.futures.as_completed(ends))
        except subprocess.TimeoutExpired:
            has_passed = False
        finally:
            for worker in workers:
                worker.kill()
    texts = [log.read_text() for log in logs]
    print(texts[0])
    assert has_passed and all("FSDP" in x for x in texts), "\n".join(x[-3000:] for x in texts)
