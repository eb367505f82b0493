from czero._run._command import main

main()
