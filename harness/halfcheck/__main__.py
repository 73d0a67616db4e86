from halfcheck.cli import main

raise SystemExit(main())
