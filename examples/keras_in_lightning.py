"""Trains a Keras model with Lightning."""

import keras
import lightning
import torch

import bridges as br


class Regressor(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = br.as_torch(net)

    def training_step(self, batch):
        x, target = batch
        return torch.nn.functional.mse_loss(self.net(x), target) + self.net.penalty

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


br.seed(0)
x = torch.randn(512, 4)
target = x[:, :1] * x[:, 1:2]
hidden = keras.layers.Dense(64, "relu", kernel_regularizer=keras.regularizers.L2(1e-5))
net = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(1)])

trainer = lightning.Trainer(max_epochs=20, accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(Regressor(net), torch.utils.data.DataLoader(list(zip(x, target)), batch_size=64))
print(f"error of the Keras model: {((net.predict(x.numpy(), verbose=0) - target.numpy()) ** 2).mean():.4f}")
