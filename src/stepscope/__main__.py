from stepscope.cli.main import main

raise SystemExit(main())
