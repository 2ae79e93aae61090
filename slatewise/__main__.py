from slatewise.cli import main

main()
