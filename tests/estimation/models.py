"""Programs that can measure their real peak, for an estimate to be held against."""

import torch
from torch import nn

import nblaunch
from nblaunch.compat.memory import PeakMeter


def llama(measure, sizes, batch, checkpointing=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    cfg, config = nblaunch.config(), LlamaConfig(use_cache=False, **sizes)
    peak = measure and PeakMeter("cpu")
    model = LlamaForCausalLM(config)
    if checkpointing:
        model.gradient_checkpointing_enable()
    model = cfg.wrap(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        for _ in range(cfg.grad_accum):
            tokens = torch.randint(config.vocab_size, batch, device=cfg.device)
            model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return peak.stop()


def conv_net(measure, batch_size):
    def block(inputs, outputs, stride=1):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    peak = measure and PeakMeter("cpu")
    blocks = block(3, 32), block(32, 32), block(32, 64, 2), block(64, 64), nn.MaxPool2d(2)
    head = block(64, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    model = nblaunch.config().wrap(nn.Sequential(*blocks, *head))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        images, labels = torch.randn(batch_size, 3, 32, 32), torch.randint(10, [batch_size])
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return peak.stop()
