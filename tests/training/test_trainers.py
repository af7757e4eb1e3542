"""Real trainers train, evaluate and predict on a dataset's batches."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Subset

import torchext
from tests.training.processes import on_ranks, values
from torchext import Graph, graph
from torchext.data import BucketSampler, LatticeDataset, collate
from torchext.lattice import best_path, smbr_loss
from torchext.nn import GraphBuffer

DEV = Path(torchext.__file__).parent / "demo" / "corpus" / "dev"
UTTERANCES, MAX_FRAMES, PDFS = 12, 500, 87

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)


def corpus(cache):
    sources = (DEV / name for name in ("feats.ark", "lat.1.gz", "ali.1.gz"))
    whole = LatticeDataset(*sources, DEV.parent / "final.mdl", cache_dir=cache)
    return Subset(whole, range(UTTERANCES)), whole.lengths[:UTTERANCES]


def as_dict(items):
    return collate(items).as_dict()


class Model(nn.Module):
    """Its loss has a term from the batch's lattices, and one from a graph of its own."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = nn.Linear(13, PDFS), []
        self.loop = GraphBuffer(Graph.from_arcs([0] * PDFS, [0] * PDFS, range(PDFS), final={0: 0.0}))

    def forward(self, features, lengths, lattices, targets, keys, labels):
        if self.training:
            self.seen.append(keys)
        logits = self.layer(features / 10)
        normaliser = graph.log_partition(logits, self.loop.graph, lengths).sum()
        reference = logits.gather(2, labels.clamp(0)[..., None])[labels >= 0].sum()
        loss = (normaliser - reference) / lengths.sum() + smbr_loss(
            logits, lattices, targets, acoustic_scale=0.1
        )
        return {"loss": loss, "pdfs": best_path(logits, lattices, acoustic_scale=0.1).pdfs}


def by_hand(model, items, device):
    with torch.no_grad():
        return model.to(device).eval()(**collate(items).to(device).as_dict())


def check_epochs(seen, count):
    """`seen` has the keys of each step of three epochs."""
    epochs = [seen[start : start + count] for start in range(0, len(seen), count)]
    assert len({repr(epoch) for epoch in epochs}) == len(epochs) == 3
    assert {len({key for keys in epoch for key in keys}) for epoch in epochs} == {UTTERANCES}


def test_lightning(tmp_path, device):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch.as_dict())["loss"]

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch), batch_size=len(batch))

        def predict_step(self, batch):
            return self.model(**batch)["pdfs"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    items, lengths = corpus(tmp_path / "cache")
    module, sampler = Module(), BucketSampler(lengths, MAX_FRAMES)
    before = by_hand(Model(), items, device)["loss"]
    whole = DataLoader(items, UTTERANCES, collate_fn=collate)
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        max_epochs=3,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=tmp_path,
    )
    trainer.fit(module, DataLoader(items, batch_sampler=sampler, collate_fn=collate), whole)
    check_epochs(module.model.seen, len(sampler))

    fresh = Module()
    (scores,) = trainer.validate(
        fresh, whole, ckpt_path=trainer.checkpoint_callback.best_model_path, verbose=False
    )
    expected = by_hand(module.model, items, device)
    assert (
        scores["loss"] == pytest.approx(expected["loss"].item(), rel=1e-5) and scores["loss"] < 0.8 * before
    )
    in_order = BucketSampler(lengths, MAX_FRAMES, shuffle=False)
    predictions = trainer.predict(fresh, DataLoader(items, batch_sampler=in_order, collate_fn=as_dict))
    for indices, rows in zip(in_order, predictions, strict=True):
        assert rows.tolist() == expected["pdfs"][indices, : rows.shape[1]].tolist()


@pytest.mark.parametrize("bucketed", [False, True])
def test_hugging_face(tmp_path, device, bucketed):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)
    items, lengths = corpus(tmp_path / "cache")
    sampler = BucketSampler(lengths, MAX_FRAMES, rank=0, world_size=1)

    class BucketTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(DataLoader(items, batch_sampler=sampler, collate_fn=as_dict))

    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        num_train_epochs=3,
        learning_rate=0.04,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=5,
        use_cpu=device.type == "cpu",
        disable_tqdm=True,
        report_to=[],
    )
    model = Model()
    before = by_hand(Model(), items, device)["loss"]
    kind = BucketTrainer if bucketed else transformers.Trainer
    trainer = kind(model, arguments, data_collator=as_dict, train_dataset=items, eval_dataset=items)
    trainer.train()
    check_epochs(model.seen, len(sampler) if bucketed else 3)

    assert trainer.evaluate()["eval_loss"] < 0.8 * before
    predicted = trainer.predict(items)
    assert predicted.predictions.tolist() == by_hand(model, items, device)["pdfs"].tolist()
    assert predicted.label_ids.tolist() == collate(items).targets.pdfs.tolist()


def accelerated_epochs():
    import accelerate

    sampler = BucketSampler([10] * UTTERANCES, 20, rank=0, world_size=1)
    loader = accelerate.data_loader.prepare_data_loader(
        DataLoader(range(UTTERANCES), batch_sampler=sampler), num_processes=2, process_index=dist.get_rank()
    )
    return [batch.tolist() for _ in range(3) for batch in loader]


def test_accelerate_shards_and_reshuffles():
    pytest.importorskip("accelerate")
    first, second = values(on_ranks(2, accelerated_epochs))
    check_epochs([mine + theirs for mine, theirs in zip(first, second, strict=True)], 3)
