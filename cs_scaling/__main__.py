from cs_scaling.cli import main

main()
