output_dir: outputs/instruct
per_device_train_batch_size: 8
