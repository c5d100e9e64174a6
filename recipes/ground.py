"""Train a model that describes a box, segments a phrase and writes captions with masks.

python recipes/ground.py                                     all of these, mixed, on the built-in sample
python recipes/ground.py --sample region                     or segment: one task on the sample
deepspeed recipes/ground.py recipes/configs/glamm.yaml       from a YAML file; flags override it
"""

from vlm_hf.config import Config
from vlm_hf.console import command
from vlm_hf.settings import parse_config


def train(config: Config) -> None:
    # Imported here, so that --help and a mistyped key answer before torch has loaded.
    from vlm_hf import DataCollatorForVis2Seq
    from vlm_hf.data.loading import load_data
    from vlm_hf.training import Run, Vis2SeqTrainer, load_model, training_arguments

    args = training_arguments(config)  # device, precision and, if asked for, DeepSpeed
    with Run(config, args) as run:  # resumes an unfinished run, and leaves a finished one alone
        processor, data = load_data(config)  # raw files -> datasets.map -> Arrow
        model = load_model(run.start(processor, data), processor, config, args)  # with a region encoder and SAM
        collator = DataCollatorForVis2Seq(processor, model, share_images=config.share_images)
        run.train(Vis2SeqTrainer(model, args, config, data, collator))


if __name__ == "__main__":
    with command():
        train(parse_config("ground"))
