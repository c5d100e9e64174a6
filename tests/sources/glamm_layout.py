"""The sample, laid out in the folders that recipes/configs/glamm.yaml names."""

import shutil
from pathlib import Path

MDETR, GCG, SEMANTIC = "RefCoco_Reg/mdetr_annotations", "GranDf/annotations", "Semantic_Segm"
FILES = {
    "coco_2017/annotations/captions_train2017.json": "captions_train.json",
    "llava_dataset/llava_instruct_150k.json": "llava_train.json",
    **{f"{MDETR}/finetune_refcoco{kind}_train.json": "regions_train.json" for kind in ("", "+", "g")},
    f"{MDETR}/final_flickr_mergedGT_train.json": "flickr_train.json",
    "visual_genome/train.json": "coco_regions_train.json",
    "visual_genome/test_caption.json": "coco_regions_val.json",
    f"{SEMANTIC}/mapillary/config_v2.0.json": "mapillary/config.json",
    f"{SEMANTIC}/paco_lvis/annotations/paco_lvis_v1_train.json": "instances_train.json",
    f"{SEMANTIC}/pascal_part/train.json": "instances_train.json",
    f"{GCG}/train/GranDf_HA_GCG_train.json": "gcg_train.json",
    f"{GCG}/train/OpenPsgGCG_train.json": "gcg_train.json",
    f"{GCG}/train/RefCOCOg_GCG_train.json": "refcocog_gcg_train.json",
    f"{GCG}/train/flickr_mergedGT_GCG_train.json": "flickr_train.json",
    f"{GCG}/val_test/val_gcg_coco_caption_gt.json": "val_gcg_coco_caption_gt.json",
    f"{GCG}/val_test/val_gcg_coco_mask_gt.json": "val_gcg_coco_mask_gt.json",
}
REFER = {"refcoco": "unc", "refcoco+": "unc", "refcocog": "umd", "refclef": "unc"}
LABEL_MAPS = {
    f"{SEMANTIC}/ade20k/annotations/training": "ade20k",
    f"{SEMANTIC}/coco_stuff/train2017": "coco_stuff",
    f"{SEMANTIC}/mapillary/training/v2.0/labels": "mapillary",
}
IMAGES = [
    "coco_2014/train2014",
    "coco_2017/train2017",
    "flikcr_30k/train",
    "visual_genome/images",
    "GranDf_HA_images/train",
    "GranDf_HA_images/val_test",
    "Refer_Segm/images/saiapr_tc-12",
    f"{SEMANTIC}/ade20k/images/training",
    f"{SEMANTIC}/mapillary/training/images",
    f"{SEMANTIC}/pascal_part/VOCdevkit/VOC2010/JPEGImages",
]


def write_glamm_layout(sample: Path, folder: Path) -> None:
    data = folder / "data"
    for target, name in (dict.fromkeys(IMAGES, "images") | LABEL_MAPS).items():
        shutil.copytree(sample / name, data / target, ignore=shutil.ignore_patterns("*.json"))
    instances = {f"Refer_Segm/{name}/instances.json": "refer/instances.json" for name in REFER}
    for target, name in (FILES | instances).items():
        prefix = '"train2017/' if "paco" in target else '"'  # PACO alone names the folder
        text = (sample / name).read_text().replace('"../images/', prefix).replace('"images/', prefix)
        (data / target).parent.mkdir(parents=True, exist_ok=True)
        (data / target).write_text(text)
    for name, authors in REFER.items():
        shutil.copy(sample / "refer/refs(unc).p", data / f"Refer_Segm/{name}/refs({authors}).p")
