from circuitmatch.cli import main

main()
