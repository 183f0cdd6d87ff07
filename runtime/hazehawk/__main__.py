from hazehawk.cli import main

main()
