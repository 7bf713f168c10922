from coteach.cli import main

main()
