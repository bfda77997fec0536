"""Trains with everything that has a state, saves often, and prints a hash of the end.

resumable.py FOLDER. Each step appends "TIME RESTARTS STEP PID" to FOLDER/rankN.
Until it has been restarted FAULTS times, it waits for its fault rather than end.
"""

import hashlib
import os
import random
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import lockstep

folder = sys.argv[1]
lockstep.init()
rank = dist.get_rank()
torch.manual_seed(0)
dataset = torch.randn(150, 64)
torch.manual_seed(1 + rank)
random.seed(rank)
net = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 64))
model = lockstep.DistributedDataParallel(net)
optimizer = lockstep.ShardedOptimizer(model, torch.optim.AdamW)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
sampler = lockstep.DistributedSampler(dataset)
loader = DataLoader(dataset, 8, sampler=sampler, num_workers=int(os.environ.get("WORKERS", "1")))
checkpointer = lockstep.Checkpointer(
    f"{folder}/saved", keep=2, model=model, optimizer=optimizer, schedule=schedule, sampler=sampler
)
log = os.open(f"{folder}/rank{rank}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]

step = checkpointer.load()
while sampler.epoch < int(os.environ.get("EPOCHS", "6")):
    for batch in loader:
        optimizer.zero_grad()
        (model(batch * random.random()) - batch).square().mean().backward()
        optimizer.step()
        step += 1
        stop = checkpointer.should_stop()
        while not stop and step == 59 and int(restarts) < int(os.environ.get("FAULTS", "0")):
            time.sleep(0.01)
            stop = checkpointer.should_stop()
        os.write(log, f"{time.monotonic()} {restarts} {step} {os.getpid()}\n".encode())
        if step % 3 == 0 or stop:
            checkpointer.save(step)
        if stop:
            print("stopped at", step)
            sys.exit()
    schedule.step()

state = [each.flatten().double() for each in net.state_dict().values()]
print("ended at", step, hashlib.sha256(torch.cat(state).numpy()).hexdigest())
