import einops
import numpy as np
import pytest

import permutile as pt

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

STEPS, WIDTH, HEADS, PATCH = 4, 16, 2, 4


class Ours:
    rearrange = staticmethod(pt.rearrange)
    permute = staticmethod(pt.permute)


class Torchs:
    @staticmethod
    def rearrange(x, pattern, **sizes):
        return einops.rearrange(x, pattern, **sizes).contiguous()

    @staticmethod
    def permute(x, axes):
        return x.permute(axes).contiguous()


class Model(nn.Module):
    """A patch embedding, then one transformer block."""

    def __init__(self, calls):
        super().__init__()
        torch.manual_seed(0)
        self.calls = calls
        self.embed, self.qkv = nn.Linear(3 * PATCH * PATCH, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.project, self.feed = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, images, labels):
        x = self.embed(self.calls.rearrange(images, "b c (h p) (w q) -> b (h w) (p q c)", p=PATCH, q=PATCH))
        q, k, v = self.calls.rearrange(self.qkv(x), "b n (three h d) -> three b h n d", three=3, h=HEADS)
        attended = (q @ self.calls.permute(k, (0, 1, 3, 2))).softmax(-1) @ v
        x = x + self.project(self.calls.permute(attended, (0, 2, 1, 3)).flatten(2))
        return functional.cross_entropy((x + self.feed(x).relu()).mean(1), labels)


def batches(where):
    generator = torch.Generator().manual_seed(1)
    labels = torch.arange(5, device=where)
    return [(torch.randn(5, 3, 8, 12, generator=generator).to(where), labels) for _ in range(STEPS)]


def step(model, images, labels):
    loss = model(images, labels)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    with torch.no_grad():
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter -= 0.5 * gradient
    return loss.detach()


def train(model, where):
    return torch.stack([step(model.to(where), *batch) for batch in batches(where)])


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_trains_to_the_same_losses(where, compiled):
    backend = "aot_eager" if where == "cpu" else "inductor"  # on the CPU, Inductor spends a minute on C++
    model = torch.compile(Model(Ours), fullgraph=True, backend=backend) if compiled else Model(Ours)
    before = pt.cache_info().launches
    tolerance = 1e-4 if compiled else 0  # a compiler sums in another order
    torch.testing.assert_close(train(model, where), train(Model(Torchs), where), rtol=tolerance, atol=1e-6)
    assert pt.cache_info().launches - before == 7 * STEPS  # four forwards; the images need no gradient


@pytest.mark.gpu
def test_a_training_step_replays_from_a_cuda_graph():
    model, graph, side = Model(Ours).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    images, labels = batches("cuda")[0]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # cuBLAS needs a run before the capture
        step(Model(Torchs).cuda(), images, labels)
    with torch.cuda.graph(graph, stream=side):
        loss = step(model, images, labels)
    losses = []
    for fresh, _ in batches("cuda"):
        images.copy_(fresh)
        graph.replay()
        losses.append(loss.clone())
    torch.testing.assert_close(torch.stack(losses), train(Model(Torchs), "cuda"))


class Frames(torch.utils.data.Dataset):
    """Large enough for several threads, which the parent has started before it forks."""

    def __len__(self):
        return 4

    def raw(self, index):
        return np.random.default_rng(index).integers(0, 256, (1024, 1024 + index, 3), np.uint8)

    def __getitem__(self, index):
        return pt.permute(torch.from_numpy(self.raw(index)), (2, 0, 1), dtype="float32")


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_forked_data_loader_workers():
    frames = Frames()
    frames[0]
    loader = torch.utils.data.DataLoader(
        frames, None, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    loaded = list(loader)
    assert len(loaded) == len(frames)
    for index, frame in enumerate(loaded):
        np.testing.assert_array_equal(frame, frames.raw(index).transpose(2, 0, 1))
