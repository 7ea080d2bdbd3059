"""Trains a Keras model under DistributedDataParallel.

torchrun --standalone --nproc-per-node=2 examples/distributed.py model.safetensors
"""

import os
import sys

import keras
import torch
import torch.distributed as dist

import bridges as br

br.seed(0)
net = keras.Sequential([keras.Input((8,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)])
x = torch.randn(64, 8)
target = x.sum(1, keepdim=True).sin() + 1

module = br.as_torch(net)
rank, workers = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
if workers > 1:
    dist.init_process_group("gloo")
    module = torch.nn.parallel.DistributedDataParallel(module)
optimizer = torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)
for _ in range(30):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(module(x[rank::workers]), target[rank::workers])
    loss.backward()
    optimizer.step()

if rank == 0:
    print(f"loss: {loss.item():.4f}")
    br.save(net, sys.argv[1])
if workers > 1:
    dist.destroy_process_group()
