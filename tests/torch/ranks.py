"""Three gloo processes on loopback, which run a test's function together."""

import datetime
import multiprocessing
import os
import traceback

import torch
import torch.distributed as dist

WORLD = 3
PATIENCE = datetime.timedelta(seconds=120)


def serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", PATIENCE, WORLD, rank)
    groups = {3: None, 2: dist.new_group([1, 2], PATIENCE)}  # whose ranks are not the global ones
    for function, size, arguments in iter(pipe.recv, None):
        try:
            torch.manual_seed(0)
            if rank >= WORLD - size:
                function(groups[size], *arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"on rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class Ranks:
    def __init__(self, store):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo"])  # which the first operator imports
        self.pipes, self.processes = [], []
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=serve, args=(rank, store, theirs)))
            self.processes[-1].start()

    def run(self, size, function, *arguments):
        """Call function(group, *arguments) on each rank of a group of this size."""
        for pipe in self.pipes:
            pipe.send((function, size, arguments))
        failures = [failure for pipe in self.pipes if (failure := pipe.recv())]
        assert not failures, "\n".join(failures)

    def close(self):
        for pipe in self.pipes:
            pipe.send(None)
        for process in self.processes:
            process.join()
