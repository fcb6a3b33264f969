import sys

from wootz.cli import main

sys.exit(main())
