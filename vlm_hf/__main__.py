from vlm_hf.cli import main

main()
