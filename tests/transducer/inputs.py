import torch


def transcripts(frames, counts, tokens, device, blank=-1):
    """Random int32 targets without the blank, and both lengths."""
    targets = torch.randint(tokens - 1, (len(frames), max(counts)))
    targets += targets >= blank % tokens
    return [x.to(device, torch.int32) for x in (targets, torch.tensor(frames), torch.tensor(counts))]


def random_logits(frames, counts, classes, device, dtype=torch.float32):
    return (2 * torch.randn(len(frames), max(frames), max(counts) + 1, classes)).to(device, dtype)


def with_gradients(function, *tensors, incoming=None):
    """The losses, and each tensor's gradient under unequal weights."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    loss = function(*leaves)
    if incoming is None:
        incoming = (1 + torch.arange(loss.numel()) % 3 / 2).view(loss.shape)
    return [loss.detach(), *torch.autograd.grad(loss, leaves, incoming.to(loss))]


def in_float64(function, *tensors, incoming=None):
    return with_gradients(function, *(x.double().cpu() for x in tensors), incoming=incoming)


def tolerance_of(dtype):
    return {torch.float64: 1e-11, torch.float32: 2e-5}.get(dtype, torch.finfo(dtype).eps)
