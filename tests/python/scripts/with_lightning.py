"""Lightning and Fabric, as their tutorials use them: python with_lightning.py FOLDER STRATEGY"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

folder, strategy = Path(sys.argv[1]), sys.argv[2]
COMMON = {"accelerator": "cpu", "devices": 2, "strategy": strategy}


def loader():
    x = torch.randn(64, 5, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, x[:, :2].sin()), batch_size=4)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", Automatic.training_step(self, batch, index), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        optimizer, last = self.optimizers(), index % 2 == 1
        with optimizer.toggle_model(sync_grad=last):
            self.manual_backward(super().training_step(batch, index))
        if last:
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            optimizer.zero_grad()


def fit(kind, **options):
    checkpoint = None
    for epochs in (1, 2):
        saver = ModelCheckpoint(folder / kind.__name__)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=epochs, callbacks=saver, **COMMON, **quiet, **options
        )
        trainer.fit(module := kind(), loader(), loader(), ckpt_path=checkpoint)
        checkpoint = saver.best_model_path
    return module


def with_fabric():
    fabric = lightning.Fabric(**COMMON)
    fabric.launch()
    for epoch in range(2):
        module = layers()
        model, optimizer = fabric.setup(module, torch.optim.AdamW(module.parameters(), lr=0.01))
        state = {"model": model, "optimizer": optimizer}
        if epoch:
            fabric.load(folder / "fabric.ckpt", state)
        for index, (x, y) in enumerate(fabric.setup_dataloaders(loader())):
            with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                fabric.backward(loss := nn.functional.mse_loss(model(x), y))
            if index % 2:
                fabric.clip_gradients(model, optimizer, max_norm=0.1)
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            fabric.all_reduce(model.eval()(x).mean() + loss)
        fabric.save(folder / "fabric.ckpt", state)
    return module


results = {
    "Automatic": fit(Automatic, accumulate_grad_batches=2, gradient_clip_val=0.1),
    "Manual": fit(Manual),
    "Sequential": with_fabric(),
}
parameters = {name: [p.tolist() for p in module.parameters()] for name, module in results.items()}
torch.save(parameters, folder / f"rank{torch.distributed.get_rank()}.pt")
