"""Hugging Face's Trainer as it would be without its fault with the routers' loss."""

from halfcheck_strategies.hf_trainer import Ddp


class AveragesTheRoutersLoss(Ddp):
    def make_trainer(self, job):
        trainer = super().make_trainer(job)
        trainer.model.router_aux_loss_coef /= job.scenario.accumulation * job.world_size
        return trainer
