from chairlift.cli import main

raise SystemExit(main())
