import sys

from cs_scaling.cli import main

main(["sweep", *sys.argv[1:]])
