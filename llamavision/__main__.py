import sys

from llamavision._cli import main

sys.exit(main())
