"""MONAI's SupervisedTrainer fits a UNet to MetaTensor batches from its own transforms and loader."""

import monai
import torch
from monai import transforms

monai.utils.set_determinism(0)
pairs = [
    monai.data.create_test_image_2d(16, 16, num_objs=2, rad_max=5, rad_min=2, noise_max=0.5, num_seg_classes=1)
    for _ in range(256)
]
keys = ["image", "label"]
prepare = transforms.Compose(
    [
        transforms.EnsureChannelFirstd(keys, channel_dim="no_channel"),
        transforms.ScaleIntensityd("image"),
        transforms.RandFlipd(keys, prob=0.5),
        transforms.EnsureTyped(keys, dtype=torch.float32),
    ]
)
data = monai.data.Dataset([{"image": image, "label": label} for image, label in pairs], prepare)
loader = monai.data.DataLoader(data, batch_size=4, shuffle=True)
assert isinstance(monai.utils.first(loader)["image"], monai.data.MetaTensor)
network = monai.networks.nets.UNet(2, 1, 1, channels=(4, 8, 16), strides=(2, 2), num_res_units=1)
trainer = monai.engines.SupervisedTrainer(
    device="cpu",
    max_epochs=1,
    accumulation_steps=2,
    train_data_loader=loader,
    network=network,
    optimizer=torch.optim.Adam(network.parameters(), 1e-2),
    loss_function=monai.losses.DiceCELoss(sigmoid=True),
)
trainer.run()
print("loss", trainer.state.output[0]["loss"])
