from cbmlib.cli import main

main()
