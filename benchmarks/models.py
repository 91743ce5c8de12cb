"""Each paper's published recipe, with random weights, on one batch of phantoms."""

from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import numpy as np
import numpy_reference
import torch
from scipy import ndimage
from timing import DEVICE, Timings, time_against_reference, time_call, time_median
from torch import Tensor, nn

from echo_lightning.cardiac.motion import Motion
from echo_lightning.cardiac.wall import Wall, clean_mask
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import CAVITY, WALL
from echo_lightning.data.transforms import resize_frames
from echo_lightning.papers.graphecv.features import compute_node_features
from echo_lightning.papers.graphecv.graph import Graph
from echo_lightning.papers.graphecv.proposals import propose_nodes
from echo_lightning.papers.transporter.physics import PhysicsFilters
from echo_lightning.phantom import Heart, Scan
from echo_lightning.phantom.infarct import Infarct, InfarctScan, steady_heart
from echo_lightning.phantom.surface import LungScan
from echo_lightning.training.module import EchoModule
from echo_lightning.workflows.config import parse_config

MAX_LOSS_ERROR = 1e-4
# Rounding can flip a ReLU, which changes the gradients by much more than it changes the loss.
MAX_GRADIENT_ERROR = 0.03


def build_modules(experiment: str, *flags: str) -> tuple[EchoModule, EchoDataModule]:
    """Return the model of `experiment` with random weights, and its DataModule on phantoms."""
    torch.manual_seed(0)
    common_flags = ["--data.root=phantoms:12", "--data.num_workers=0"]
    config = parse_config("fit", ["--config", experiment, *common_flags, *flags])
    model = config.build_section("model")
    data = config.build_section("data")
    data.prepare_studies(model.get_data_requirements())
    with patch.object(model, "initialize_weights"):  # it would download pretrained weights
        model.prepare_fit(data)
    return model, data


def concatenate_gradients(network: nn.Module) -> Tensor:
    """Return the gradients of `network` as one vector."""
    gradients = (parameter.grad for parameter in network.parameters())
    return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])


def compare_steps(
    actual: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]
) -> dict[str, float]:
    """Assert that two (loss, gradients) results agree, and return their relative L2 errors."""
    loss_error, gradient_error = (
        float((value - reference).norm() / reference.norm())
        for value, reference in zip(actual, expected, strict=True)
    )
    errors = {"loss_error": loss_error, "gradient_error": gradient_error}
    assert loss_error < MAX_LOSS_ERROR, errors
    assert gradient_error < MAX_GRADIENT_ERROR, errors
    return errors


def time_model_steps(
    label: str,
    experiment: str,
    *flags: str,
    repeats: int = 3,
    configure_model: Callable[[EchoModule], None] | None = None,
) -> Timings:
    """Time loading from the cache, inference, and a training step with its optimizer step.

    Args:
        label: Prefix of the result labels.
        experiment: The experiment's name, as `--config` accepts it.
        *flags: Command-line overrides of the experiment.
        repeats: Number of timed calls of inference and of the training step.
        configure_model: Called with the model before it is timed.
    """
    model, data = build_modules(experiment, *flags)
    model.to(DEVICE)
    if configure_model:
        configure_model(model)
    loader = data.train_dataloader()
    batch = max(loader, key=lambda batch: batch["valid"].sum())
    batch["video"] = torch.zeros(len(batch["study"]))  # as in an evaluation batch
    batch = model.move_batch_to_device(batch)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)

    def run_training_step() -> None:
        optimizer.zero_grad()
        sum(model.losses(batch).values()).backward()
        optimizer.step()

    epoch_seconds = time_median(lambda: list(loader))
    yield f"{label}: load an epoch's sample", epoch_seconds / len(loader.dataset)
    label += f", a {batch['valid'].sum()}-frame batch"
    model.eval()
    with torch.inference_mode():
        seconds = time_median(lambda: model.predict(batch), repeats)
    yield f"{label}: inference", seconds
    model.train()
    yield f"{label}: training step", time_median(run_training_step, repeats)


def _enable_flag(model: EchoModule, name: str) -> None:
    """Set an existing attribute to True. Creating one would silently time another code path."""
    if not hasattr(model, name):
        raise AttributeError(f"{type(model).__name__} has no attribute {name}")
    setattr(model, name, True)


def _enable_segmenter(model: EchoModule) -> None:
    """Mark the infarct model's segmenter as trained, as a checkpoint does, so `predict` runs it."""
    model.set_extra_state(model.get_extra_state() | {"segmenter": True})


def benchmark_gemtrans() -> Timings:
    yield from time_model_steps(
        "ViT-B at 112 pixels", "gemtrans/echonet-dynamic", "--model.size=112"
    )
    yield from time_model_steps("ViT-B at 224 pixels", "gemtrans/echonet-dynamic", repeats=1)


def benchmark_echognn() -> Timings:
    flags = ["--data.batch_size=2", "--model.pretrain_epochs=0"]
    yield from time_model_steps("two clips at 112 pixels", "echognn/echonet-dynamic", *flags)


def benchmark_pulseheart() -> Timings:
    flags = ["--data.batch_size=1", "--data.only.min_frames=1"]
    yield from time_model_steps(
        "MoViNet A0, without stored features", "pulseheart/echonet-dynamic", *flags
    )


def benchmark_echoglad() -> Timings:
    yield from time_model_steps("224 pixels", "echoglad/unity")


def benchmark_mi() -> Timings:
    """Time the wall motion features against the NumPy reference, and then the segmenter."""
    rng = np.random.default_rng(0)
    scan = InfarctScan(steady_heart(rng), Infarct(2, 0.2), "A4C", rng, (224, 224))
    walls = [scan.labels(scan.ed + frame) == WALL for frame in range(25)]
    compute_reference = partial(numpy_reference.compute_wall_features, walls)

    def compute_features() -> np.ndarray:
        return Motion.of(map(clean_mask, walls)).features()

    # In systole the reference boundary includes the wall's cut ends, which `Wall` excludes. So
    # points are compared before systole, and over the full cycle only the least mobile segment.
    for mask in walls[:5]:
        points, _ = numpy_reference.compute_segments(mask)
        expected = np.array([points[segment] for segment in sorted(points)])[..., ::-1]  # (x, y)
        wall = Wall.from_mask(clean_mask(mask))
        actual = wall.sample_segment_points(numpy_reference.POINTS_PER_SEGMENT)
        assert np.abs(actual - expected).max() < 3  # pixels
    assert compute_features()[0].argmin() == compute_reference()[0].argmin()
    yield from time_against_reference(
        "25 walls to 18 features", compute_features, compute_reference
    )
    flags = ["--data.batch_size=1", "--data.fold=0"]
    yield from time_model_steps(
        "the encoder-decoder at 224 pixels", "mi/hmc-qu", *flags, configure_model=_enable_segmenter
    )


def benchmark_graphecv() -> Timings:
    """Time the node features and the graph against the NumPy reference, and then the segmenter."""
    yield from _time_node_features()
    yield from _time_graph_fit()
    yield from time_model_steps("FgSegNet_S at 224 pixels", "graphecv/camus", repeats=1)


def _time_node_features() -> Timings:
    rng = np.random.default_rng(0)
    scan = Scan(Heart.random(rng), "A4C", rng, (128, 128))
    frames = scan.render_frames(range(8))
    cavity = scan.labels(1) == CAVITY
    logits = ndimage.gaussian_filter(16 * cavity - 8.0, 2).astype(np.float32)
    for proposal_type in ("components", "pieces"):
        nodes = propose_nodes(logits, proposal_type)
        arguments = (nodes, frames[1], frames[0], np.median(frames, 0))
        optimized = partial(compute_node_features, *arguments)
        reference = partial(numpy_reference.compute_node_features, *arguments)
        assert np.isclose(optimized(), reference(), rtol=1e-3, atol=1e-3).mean() > 0.99
        label = f"a frame's features, as {proposal_type} ({nodes.max()})"
        yield from time_against_reference(label, optimized, reference)


def _time_graph_fit() -> Timings:
    neighbor_count = 30
    epsilon = 0.2
    features = torch.randn(50_000, 148)
    labels = torch.zeros(50_000)
    labels[::20] = features[::20, 0].sign()
    subset = (features[:5000], labels[:5000])
    arrays = [tensor.numpy() for tensor in subset]
    optimized = partial(Graph.fit, *subset, neighbor_count, epsilon, 1)
    reference = partial(numpy_reference.compute_graph_signal, *arrays, neighbor_count, epsilon)
    np.testing.assert_allclose(optimized().signal, reference(), atol=0.01)
    yield from time_against_reference("a graph of 5,000 nodes", optimized, reference)
    seconds = time_call(lambda: Graph.fit(features, labels, neighbor_count, epsilon, 1))
    yield "a graph of 50,000 nodes", seconds


def benchmark_transporter() -> Timings:
    """Time the acoustic feature maps, and then the network."""
    frames = resize_frames(LungScan(2, np.random.default_rng(0)).render_frames()[:1], (256, 256))
    seconds = time_median(
        lambda: PhysicsFilters()(torch.tensor(frames, device=DEVICE) / 255), repeats=9
    )
    yield "the maps of one frame", seconds
    flags = ["--data.batch_size=2", "--data.fold=0", "--model.pairs=8"]
    # In validation during a fit, `predict` runs only the network, without keypoint evaluation.
    configure_model = partial(_enable_flag, name="is_fit_validation")
    yield from time_model_steps(
        "256 pixels", "transporter/pocus", *flags, configure_model=configure_model
    )
