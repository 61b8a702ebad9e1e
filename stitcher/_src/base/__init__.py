"""What every wing uses: the types of segments and batches, errors, trees and checks."""
