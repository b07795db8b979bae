"""A script that knows nothing of cb: it trains with and without compiling, and writes down the losses."""

import json
import os
import sys
from pathlib import Path

assert "torch" not in sys.modules  # or the next line would come too late
os.environ["OMP_NUM_THREADS"] = "1"

import torch  # noqa: E402

library, folder = sys.argv[1], Path(sys.argv[2])


def with_transformers(compiled):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 8))]
    quiet = dict(report_to=[], save_strategy="no", disable_tqdm=True, use_cpu=True)
    arguments = TrainingArguments(
        folder, max_steps=4, logging_steps=1, learning_rate=1e-2, torch_compile=compiled, **quiet
    )
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_lightning(compiled):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8))

        def training_step(self, batch, index):
            return torch.nn.functional.mse_loss(self.net(batch), batch.sin())

        def on_train_batch_end(self, outputs, batch, index):
            losses.append(outputs["loss"].item())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    losses, model = [], Regression()
    data = torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=8)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu")
    lightning.Trainer(max_epochs=1, **quiet).fit(torch.compile(model) if compiled else model, data)
    return losses


def train(compiled):
    torch.manual_seed(0)
    return {"transformers": with_transformers, "lightning": with_lightning}[library](compiled)


(folder / "losses.json").write_text(json.dumps([train(False), train(True)]))
